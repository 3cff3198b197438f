#include "plan/search/variants.hpp"

#include <algorithm>
#include <bit>

#include "dsl/parallel.hpp"
#include "plan/resolve/axes.hpp"
#include "plan/search/pins.hpp"

namespace actorpp {
namespace {

using Mode = Topology::SequenceMode;
using Parallel = Topology::Parallel;

constexpr int any_size_up_to = 8;  // a larger process group must divide its work evenly
constexpr int most_tensor = 128;
constexpr int most_context = 64;
// Of a sample, for each context-parallel worker. Fewer leave an expert's products almost no rows.
constexpr int64_t least_rows = 16;
constexpr int64_t least_rows_with_experts = 1024;

template <class T>
std::vector<T> choices(const Topology& topology, const std::string& name, T Parallel::* field,
                       const std::vector<T>& all) {
  return is_pinned(topology, "parallel." + name) ? std::vector{topology.parallel.*field} : all;
}

template <class Divides>
std::vector<int> sizes_up_to(int64_t most, const Divides& divides) {
  std::vector<int> sizes = {1};
  for (int size = 2; size <= most; ++size) {
    if (size <= any_size_up_to || divides(size)) sizes.push_back(size);
  }
  return sizes;
}

bool has_meaning(const Parallel& parallel) {
  return (dsl::tensor_mode(parallel.sequence_mode) == Mode::None || parallel.tensor > 1) &&
         (dsl::context_mode(parallel.sequence_mode) == Mode::None) == (parallel.sequence == 1);
}

bool has_zero_meaning(const Parallel& parallel) {
  if (parallel.zero_group.value_or(parallel.expert) % parallel.expert != 0) return false;
  if (parallel.zero == 3) return true;
  return (parallel.zero > 0 || !parallel.zero_group) && parallel.zero_parameters == 1 &&
         (!parallel.prefetch || parallel.offload.parameters > 0);
}

std::vector<Parallel> group_settings(const Topology& topology, const ModelSpec& model) {
  const int64_t heads = std::max<int64_t>(model.attention_heads, 1);
  const auto experts =
      choices(topology, "expert", &Parallel::expert,
              sizes_up_to(model.experts, [&](int size) { return model.experts % size == 0; }));
  // Each tensor worker sends all its rows to the experts, so those models gain nothing from many.
  const auto tensors = sizes_up_to(model.experts > 0 ? any_size_up_to : most_tensor,
                                   [&](int size) { return heads % size == 0; });
  const auto contexts =
      sizes_up_to(std::min<int64_t>(most_context,
                                    topology.data.seq_len /
                                        (model.experts > 0 ? least_rows_with_experts : least_rows)),
                  [](unsigned size) { return std::has_single_bit(size); });
  const auto modes =
      choices(topology, "sequence_mode", &Parallel::sequence_mode,
              {Mode::None, Mode::SplitGather, Mode::Ring, Mode::AllToAll, Mode::RingAttention,
               Mode::SplitGatherAndAllToAll, Mode::RingAndAllToAll,
               Mode::SplitGatherAndRingAttention, Mode::RingAndRingAttention});
  std::vector<Parallel> settings;
  Parallel parallel = topology.parallel;
  for (const int tensor : choices(topology, "tensor", &Parallel::tensor, tensors)) {
    for (const int context : choices(topology, "sequence", &Parallel::sequence, contexts)) {
      for (const Mode mode : modes) {
        parallel.tensor = tensor;
        parallel.sequence = context;
        parallel.sequence_mode = mode;
        // Ulysses shards whole heads, and the costs assume equal shards.
        const bool even = dsl::context_mode(mode) != Mode::AllToAll ||
                          heads % (int64_t{tensor} * context) == 0 ||
                          is_pinned(topology, "parallel.sequence_mode");
        if (!even || !has_meaning(parallel)) continue;
        for (const int expert : experts) {
          parallel.expert = expert;
          if (!object_to_axes(parallel, model)) settings.push_back(parallel);
        }
      }
    }
  }
  return settings;
}

}  // namespace

Variants::Variants(const Topology& topology, const ModelSpec& model, const Cluster& cluster)
    : topology_(topology),
      model_(model),
      cluster_(cluster),
      settings_(group_settings(topology, model)) {}

const std::vector<ShapeFitter>& Variants::fitters_of(size_t setting) {
  std::vector<ShapeFitter>& fitters = fitters_[setting];
  if (!fitters.empty()) return fitters;
  Topology topology = topology_;
  Parallel& parallel = topology.parallel = settings_[setting];
  if (!is_pinned(topology, "pipeline.barrier")) topology.pipeline.barrier = true;
  const WorkerParts parts =
      parts_
          .try_emplace({parallel.tensor, parallel.expert}, model_,
                       Parallel{.tensor = parallel.tensor, .expert = parallel.expert})
          .first->second.with_rows(parallel);

  std::vector<Topology::Offload> offloads = {{}};
  if (cluster_.hardware.accelerator && cluster_.hardware.host_memory_bytes) {
    offloads.insert(offloads.end(), {{.optimizer = 1}, {.optimizer = 1, .parameters = 1}});
  }
  if (!parallel.auto_offload)
    offloads = choices(topology_, "offload", &Parallel::offload, offloads);
  // Hybrid sharding, with a ZeRO group on each node.
  std::vector<std::optional<int>> groups = {std::nullopt};
  const int on_node = cluster_.hardware.devices_per_node / (parallel.tensor * parallel.sequence);
  if (on_node > 0 && on_node * parallel.sequence > 1) groups.emplace_back(on_node);
  parallel.zero_parameters =
      choices(topology_, "zero_parameters", &Parallel::zero_parameters, {1.0}).front();
  parallel.prefetch = choices(topology_, "prefetch", &Parallel::prefetch, {std::nullopt}).front();
  for (const int zero : choices(topology_, "zero", &Parallel::zero, {0, 1, 2, 3})) {
    for (const auto& group : choices(topology_, "zero_group", &Parallel::zero_group, groups)) {
      for (const Topology::Offload& offload : offloads) {
        parallel.zero = zero;
        parallel.zero_group = group;
        parallel.offload = offload;
        if (has_zero_meaning(parallel)) fitters.emplace_back(topology, model_, parts, cluster_);
      }
    }
  }
  return fitters;
}

std::vector<const ShapeFitter*> Variants::dividing(int ranks) {
  std::vector<const ShapeFitter*> found;
  for (size_t setting = 0; setting < settings_.size(); ++setting) {
    const Parallel& parallel = settings_[setting];
    if (ranks % (int64_t{parallel.expert} * parallel.tensor * parallel.sequence) != 0) continue;
    for (const ShapeFitter& fitter : fitters_of(setting)) found.push_back(&fitter);
  }
  return found;
}

}  // namespace actorpp
