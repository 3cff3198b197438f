#include "modules/inventory.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "actorpp/error.hpp"
#include "dsl/nearest.hpp"
#include "modules/buffers.hpp"
#include "spec/parameter_groups.hpp"

namespace actorpp::modules {
namespace {

/// Some CUDA operators, such as grouped_mm, refuse a weight that is not aligned to 16 bytes. With
/// the roundest sizes first, each tensor is aligned as far as its own size is, with no padding.
void assign_offsets(BucketSpec& bucket) {
  constexpr int64_t aligned_elements = 8;  // of a 16-bit type
  for (int64_t multiple = aligned_elements; multiple > 0; multiple /= 2) {
    for (ParameterSpec& tensor : bucket.is_statistics() ? bucket.buffers : bucket.parameters) {
      if (std::gcd(tensor.elements(), aligned_elements) != multiple) continue;
      tensor.offset = bucket.elements;
      bucket.elements += tensor.elements();
    }
  }
}

}  // namespace

at::Tensor opening_of(const at::Tensor& tensor) {
  constexpr int64_t elements = 8;
  return tensor.detach().flatten().slice(0, 0, elements).cpu().to(at::kDouble);
}

void require_storable(const std::string& name, const at::Tensor& values, bool buffer) {
  if (values.scalar_type() == at::kFloat) return;
  if (!buffer || !at::isIntegralType(values.scalar_type(), /*includeBool=*/true)) {
    throw InputError(fmt::format("{}: has type {}; use Float{}", name,
                                 c10::toString(values.scalar_type()),
                                 buffer ? ", Bool or an integer type" : ""));
  }
  if (values.to(at::kDouble).abs().max().item<double>() > max_whole_buffer_value) {
    throw InputError(
        fmt::format("{}: holds a whole number beyond {}, which would not be stored exactly", name,
                    max_whole_buffer_value));
  }
}

void Inventory::add(const ModuleTensor& held, int layer) {
  for (const std::string& name : held.names) {
    if (name.find_first_of("/@") != std::string::npos) {
      throw InputError(fmt::format("{}: checkpoints reserve / and @; use another name", name));
    }
    if (!by_name_.emplace(name, entries_.size()).second) {
      throw InputError(fmt::format("{}: two layers' tensors have this name; rename one", name));
    }
  }
  require_storable(held.names.front(), held.tensor, held.buffer);
  const Role learned = held.tensor.requires_grad() ? Role::Trained : Role::Frozen;
  entries_.push_back({held.names, held.tensor.sizes().vec(), held.buffer ? Role::Buffer : learned,
                      layer, opening_of(held.tensor)});
}

void Inventory::add_or_share(const ModuleTensor& held, int layer) {
  const auto found = by_name_.find(held.names.front());
  if (found == by_name_.end()) return add(held, layer);
  if (held.buffer) {
    throw InputError(fmt::format("{}: two layers use this buffer, so the model cannot be cut there",
                                 held.names.front()));
  }
  entries_[found->second].later_layers.push_back(layer);
}

const Inventory::Entry& Inventory::at(const std::string& name, const std::string& where) const {
  if (const auto found = by_name_.find(name); found != by_name_.end()) {
    return entries_[found->second];
  }
  std::vector<std::string> known;
  known.reserve(by_name_.size());
  for (const auto& [other, index] : by_name_) known.push_back(other);
  const std::optional<std::string> nearest = nearest_name(name, known);
  throw InputError(fmt::format(
      "{}: no parameter or buffer is named \"{}\"; {}", where, name,
      nearest ? fmt::format("did you mean \"{}\"?", *nearest) : "names are \"LAYER.NAME\""));
}

/// For each entry, the entry that it is tied to, or itself.
std::vector<size_t> Inventory::owners(const std::map<std::string, std::string>& tied) const {
  std::vector<size_t> owner(entries_.size());
  std::iota(owner.begin(), owner.end(), 0);
  for (const auto& [name, other] : tied) {
    const Entry& user = at(name, "Model::tied");
    const Entry& giver = at(other, "Model::tied");
    if (user.shape != giver.shape) {
      throw InputError(fmt::format("Model::tied: {} has shape {} and {} has {}; they must be equal",
                                   name, user.shape, other, giver.shape));
    }
    if (user.role != giver.role || user.role == Role::Buffer) {
      throw InputError(fmt::format(
          "Model::tied: {} and {} must be parameters, both trained or both frozen", name, other));
    }
    const size_t from = owner[by_name_.at(name)];
    const size_t to = owner[by_name_.at(other)];
    std::ranges::replace(owner, from, to);
  }
  return owner;
}

void Inventory::lay_out(const std::map<std::string, std::string>& tied, ModelSpec& spec) const {
  const std::vector<size_t> owner = owners(tied);
  std::vector<std::vector<const Entry*>> uses(entries_.size());
  for (size_t index = 0; index < entries_.size(); ++index) {
    uses[owner[index]].push_back(&entries_[index]);
  }

  std::map<std::tuple<std::set<int>, Role, bool>, size_t> bucket_of;
  for (size_t index = 0; index < entries_.size(); ++index) {
    if (owner[index] != index) continue;
    const Entry& entry = entries_[index];
    ParameterSpec tensor{
        .name = entry.names.front(), .shape = entry.shape, .buffer = entry.role == Role::Buffer};
    std::set<int> layers;
    for (const Entry* use : uses[index]) {
      layers.insert(use->layer);
      layers.insert(use->later_layers.begin(), use->later_layers.end());
      std::ranges::remove_copy(use->names, std::back_inserter(tensor.aliases), tensor.name);
    }
    std::vector<std::string> names = tensor.aliases;
    names.push_back(tensor.name);
    const Topology::ParameterGroup group = group_of(spec.optimizer, names);
    const Role role = entry.role == Role::Trained && group.frozen ? Role::Frozen : entry.role;
    tensor.update =
        update_settings(spec.optimizer, group,
                        role == Role::Trained && entry.shape.size() == 2 && layers.size() == 1 &&
                            spec.layers[entry.layer].kind == LayerKind::Block);
    const auto [found, is_new] =
        bucket_of.try_emplace({layers, role, tensor.update.muon}, spec.buckets.size());
    if (is_new) {
      for (const int layer : layers) spec.layers[layer].buckets.push_back(found->second);
      spec.buckets.push_back({.layers = {layers.begin(), layers.end()},
                              .trainable = role == Role::Trained,
                              .observed = BucketSpec::Observed::PartialSums});
    }
    BucketSpec& bucket = spec.buckets[found->second];
    (entry.role == Role::Buffer ? bucket.buffers : bucket.parameters).push_back(std::move(tensor));
  }
  std::ranges::for_each(spec.buckets, assign_offsets);
}

}  // namespace actorpp::modules
