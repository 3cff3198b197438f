#include "zero/bucket_state.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <iterator>
#include <utility>

#include "ops/activation_type.hpp"
#include "ops/ops.hpp"
#include "optim/muon.hpp"
#include "store/shards.hpp"

namespace actorpp {
namespace {

using Kind = MemoryTracker::Kind;

// A preview works on copies of so many elements at a time, which on the CPU stay in the cache.
constexpr int64_t cpu_preview_elements = 1 << 16;
constexpr int64_t gpu_preview_elements = 1 << 23;

Kind unless_offloaded(Kind kind, bool offloaded) { return offloaded ? Kind::Offloaded : kind; }

std::string handover_name(const Segment& segment, std::string_view slot) {
  return fmt::format("{}@{}", slot, segment.range.first);
}

}  // namespace

BucketState::BucketState(const BucketSpec& spec, Topology::Precision precision,
                         const GroupOptimizer* optimizer, Memory memory, ShardLayout layout,
                         bool previews)
    : spec_(&spec),
      optimizer_(optimizer),
      memory_(memory),
      layout_(std::move(layout)),
      readable_type_(spec.is_statistics() || spec.nf4_group > 0 ? at::kFloat
                                                                : ops::activation_type(precision)),
      previews_(previews && optimizer != nullptr && spec.trainable && !spec.is_statistics()),
      segments_(segments_of(layout_, spec.stored_elements())) {
  if (spec.trainable && optimizer != nullptr) state_slots_ = optimizer->state(spec);
  if (!layout_.reshards_weights()) {
    whole_ = memory_.make(Kind::Parameters, spec.stored_elements(), readable_type());
  }
  for (Segment& segment : segments_) allocate(segment);
}

void BucketState::allocate(Segment& segment) const {
  const auto [first, count] = segment.range;
  const Kind weights = unless_offloaded(Kind::Parameters, segment.weights_offloaded);
  segment.readable = whole_.defined() ? whole_.narrow(0, first, count)
                                      : memory_.make_lasting(weights, count, readable_type());
  if (!segment.own) return;
  const Kind state = unless_offloaded(Kind::Optimizer, segment.state_offloaded);
  segment.slots[weight_slot] = rounds() ? memory_.make_lasting(state, count) : segment.readable;
  for (const std::string_view slot : state_slots_)
    segment.slots[slot] = memory_.make_lasting(state, count);
}

std::span<const Segment> BucketState::segments(int unit) const {
  const auto found = std::ranges::equal_range(segments_, unit, {}, &Segment::unit);
  return {found.begin(), found.end()};
}

void BucketState::load(const FillSlice& fill) {
  if (!spec_->has_master_weights()) {
    load_frozen(*spec_, segments_, memory_.device, fill);
    return publish();
  }
  for (const Segment& segment : segments_) {
    for (const auto& [slot, values] : segment.slots) {
      std::ranges::for_each(slices_of(*spec_, slot, segment.range, values), fill);
    }
  }
  round_and_publish();
}

void BucketState::round(const Segment& segment, const auto& write) const {
  if (!rounds() || segment.state_offloaded == segment.weights_offloaded) {
    return write(rounds() ? segment.readable : at::Tensor());
  }
  const at::Tensor rounded =
      memory_.make(unless_offloaded(Kind::Parameters, segment.state_offloaded), segment.range.count,
                   readable_type());
  write(rounded);
  copy_across(segment.readable, rounded);
}

void BucketState::round_and_publish() {
  for (const Segment& segment : segments_) {
    if (!rounds() || !segment.own) continue;
    round(segment,
          [&](const at::Tensor& into) { ops::round_into(into, segment.slots.at(weight_slot)); });
  }
  publish();
}

void BucketState::publish() {
  // This waits for the device, but only until there is a history.
  if (spec_->keeps_maxima() && revision_ == 0 && !whole_.any().item<bool>()) return;
  ++revision_;
}

Values BucketState::give() const {
  Values values;
  for (const Segment& segment : segments_) {
    for (const auto& [slot, flat] : segment.slots) {
      // Freeing pinned memory waits for the GPU, so MPI's thread must not be the last to hold it.
      const bool pinned = flat.device() != memory_.device;
      values.set(handover_name(segment, slot), pinned ? flat.clone() : flat);
    }
  }
  return values;
}

// A copy, because a sender in this process may go on using a shared bucket.
void BucketState::take(const Values& values) {
  for (const Segment& segment : segments_) {
    for (const auto& [slot, flat] : segment.slots) {
      flat.copy_(values.at(handover_name(segment, slot)));
    }
  }
  round_and_publish();
}

void BucketState::copy_from(const BucketState& other) {
  for (const Segment& to : segments_) {
    for (const Segment& from : other.segments_) {
      const Range both = overlap(to.range, from.range);
      if (both.count == 0) continue;
      for (const auto& [slot, flat] : to.slots) {
        to.part(flat, both).copy_(from.part(from.slots.at(slot), both));
      }
    }
  }
  round_and_publish();
}

BucketView BucketState::view(int layer) {
  if (!has_gradient()) return {whole_, {}, &revision_};
  const bool whole = !layout_.shards_gradient();
  at::Tensor& gradient = gradients_[layer];
  if (!gradient.defined()) {
    const int64_t elements = whole ? spec_->elements : own_elements_before(spec_->elements);
    gradient = memory_.make(Kind::Gradients, elements).zero_();
  }
  return {whole_, whole ? gradient : at::Tensor(), &revision_};
}

at::Tensor BucketState::gradient_shard(int layer, int unit) const {
  if (layout_.zero == 0) return gradient(layer);
  return part_of_gradient(gradient(layer), layout_.shard(unit, layout_.index));
}

at::Tensor BucketState::part_of_gradient(const at::Tensor& gradient, Range elements) const {
  const bool packed = layout_.shards_gradient();
  return gradient.narrow(0, packed ? own_elements_before(elements.first) : elements.first,
                         elements.count);
}

int64_t BucketState::own_elements_before(int64_t element) const {
  int64_t count = 0;
  for (const Segment& segment : segments_) {
    if (segment.own) count += overlap(segment.range, {0, element}).count;
  }
  return count;
}

at::Tensor BucketState::own_gradient(Range elements) const {
  const at::Tensor& total = gradients_.begin()->second;
  return elements.count == 0 ? total.narrow(0, 0, 0) : part_of_gradient(total, elements);
}

void BucketState::apply_muon_momentum(double gradient_scale, double momentum) const {
  for (const Segment& segment : segments_) {
    if (!segment.own) continue;
    const at::Tensor gradient = own_gradient(segment.range);
    const at::Tensor near =
        segment.state_offloaded ? memory_.copy(Kind::Offloaded, gradient) : gradient;
    muon_momentum(near, segment.slots.at(momentum_slot), gradient_scale, momentum);
    if (segment.state_offloaded) copy_across(gradient, near);
  }
}

void BucketState::update(const protocol::Update& update) { this->update(update, true); }

void BucketState::update(const protocol::Update& update, bool writes_readable) {
  bool applied = update.skip;
  for (const auto& [layer, gradient] : gradients_) {
    if (std::exchange(applied, true)) {
      gradient.zero_();
      continue;
    }
    if (spec_->keeps_maxima()) {
      remember(gradient);
    } else if (spec_->observed == BucketSpec::Observed::ExpertLoad) {
      const at::Tensor load = gradient.to(at::kDouble);
      whole_.add_(load.mean().sub(load).sign_().to(at::kFloat), spec_->bias_step);
      gradient.zero_();
    } else if (spec_->is_statistics()) {
      whole_.copy_(gradient);
      gradient.zero_();
    } else {
      for (const Segment& segment : segments_) {
        if (segment.own) {
          apply(update, segment, part_of_gradient(gradient, segment.range), writes_readable);
        } else if (!layout_.shards_gradient()) {
          part_of_gradient(gradient, segment.range).zero_();
        }
      }
    }
    if (writes_readable) publish();
  }
}

void BucketState::back_up() {
  const auto keep = [&](const at::Tensor& flat, bool offloaded) {
    backups_.emplace_back(flat, memory_.copy(unless_offloaded(Kind::Optimizer, offloaded), flat));
  };
  if (!has_gradient() || !(spec_->is_statistics() || is_orthogonalized())) return;
  keep(gradients_.begin()->second, false);
  if (spec_->is_statistics()) return keep(whole_, false);
  for (const Segment& segment : segments_) {
    if (segment.own) keep(segment.slots.at(momentum_slot), segment.state_offloaded);
  }
}

void BucketState::preview(const protocol::Update& update, double clip_norm) {
  if (spec_->is_statistics()) return this->update(update);
  if (!has_gradient()) return;
  // A wrong preview is thrown away, but its weights should not make a user's layer throw.
  const bool is_bounded = clip_norm > 0 && !is_orthogonalized();
  const double limit =
      std::min<double>(is_bounded ? 2 * clip_norm / update.gradient_scale : HUGE_VAL, FLT_MAX);
  for (const Segment& segment : segments_) {
    if (!segment.own) continue;
    const bool on_cpu = segment.state_offloaded || memory_.device.is_cpu();
    const int64_t most = !optimizer_->is_elementwise() ? segment.range.count
                         : on_cpu                      ? cpu_preview_elements
                                                       : gpu_preview_elements;
    for (int64_t done = 0; done < segment.range.count; done += most) {
      Segment scratch = segment;
      scratch.range = overlap(segment.range, {segment.range.first + done, most});
      scratch.readable = segment.part(segment.readable, scratch.range);
      for (auto& [slot, flat] : scratch.slots) flat = segment.part(flat, scratch.range).clone();
      apply(update, scratch, own_gradient(scratch.range).nan_to_num(0, 0, 0).clamp_(-limit, limit));
    }
  }
  publish();
}

void BucketState::commit(const protocol::Update& update) {
  backups_.clear();
  if (!spec_->is_statistics()) this->update(update, /*writes_readable=*/false);
}

void BucketState::roll_back() {
  if (!has_gradient()) return;
  for (const auto& [flat, copy] : std::exchange(backups_, {})) flat.copy_(copy);
  if (spec_->keeps_maxima()) revision_ = 0;  // the history may be empty again
  round_and_publish();
}

// Each row is one history. An amax that is not finite would spoil the scale for its whole length.
void BucketState::remember(const at::Tensor& observed) const {
  const int64_t length = spec_->buffers.front().shape.back();
  const at::Tensor history = whole_.view({-1, length});
  const at::Tensor newest = observed.view({-1, length}).narrow(1, 0, 1).nan_to_num(0, 0, 0);
  history.copy_(at::cat({newest, history.narrow(1, 0, length - 1)}, 1));
  observed.zero_();
}

// The update runs where the optimizer's state is, and whatever lies elsewhere is copied there.
void BucketState::apply(const protocol::Update& update, const Segment& segment,
                        const at::Tensor& gradient, bool writes_readable) const {
  const auto brought = [&](const at::Tensor& flat, bool offloaded, Kind kind) {
    if (offloaded == segment.state_offloaded) return flat;
    return memory_.copy(unless_offloaded(kind, segment.state_offloaded), flat);
  };
  const at::Tensor& master = segment.slots.at(weight_slot);
  const at::Tensor weights = brought(master, is_master_offloaded(segment), Kind::Parameters);
  const at::Tensor total = brought(gradient, false, Kind::Gradients);

  const auto step = [&](const at::Tensor& readable) {
    const bool is_fp32 = readable_type_ == at::kFloat;
    const at::Tensor rounded = is_fp32 ? at::Tensor() : readable;
    std::vector<ShardUpdate> shards;
    for (const auto& [parameter, slot, offset, values] :
         slices_of(*spec_, weight_slot, segment.range, weights)) {
      const Range elements{parameter->offset + offset, values.numel()};
      ShardUpdate& shard = shards.emplace_back(parameter, values, segment.part(total, elements));
      for (const std::string_view name : state_slots_) {
        shard.state.push_back(segment.part(segment.slots.at(name), elements));
      }
      if (rounded.defined()) shard.rounded = segment.part(rounded, elements);
    }
    optimizer_->update(update, std::move(shards));
    if (is_fp32 && readable.defined()) readable.copy_(weights);
  };
  writes_readable ? round(segment, step) : step({});
  if (!weights.is_same(master)) copy_across(master, weights);
  if (!total.is_same(gradient)) gradient.zero_();
}

std::vector<TensorSlice> BucketState::slices(std::string_view slot) const {
  std::vector<TensorSlice> slices;
  if (spec_->keeps_maxima() || (slot == gradient_slot && gradients_.empty())) return slices;
  for (const Segment& segment : segments_) {
    if (!segment.own) continue;
    if (spec_->nf4_group > 0) {
      for (const ParameterSpec& parameter : spec_->parameters) {
        slices.push_back({&parameter, slot, segment.range.first, segment.readable});
      }
      continue;
    }
    const at::Tensor values = slot == gradient_slot
                                  ? part_of_gradient(gradients_.begin()->second, segment.range)
                                  : segment.slots.at(slot);
    std::ranges::move(slices_of(*spec_, slot, segment.range, values), std::back_inserter(slices));
  }
  return slices;
}

std::vector<TensorSlice> BucketState::state(SavedShare share, bool copied) const {
  std::vector<TensorSlice> slices;
  if (!spec_->has_master_weights()) return slices;
  for (const Segment& segment : segments_) {
    const auto [first, count] = split_range(segment.range.count, share.index, share.savers);
    for (const auto& [slot, flat] : segment.slots) {
      at::Tensor copy = flat.narrow(0, first, count);
      // Frozen weights never change, so they need no copy.
      if (copied && spec_->is_reduced()) copy = at::empty({count}, at::kFloat).copy_(copy);
      std::ranges::move(slices_of(*spec_, slot, {segment.range.first + first, count}, copy),
                        std::back_inserter(slices));
    }
  }
  return slices;
}

}  // namespace actorpp
