#include "modules/buffers.hpp"

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/zeros_like.h>
#include <fmt/format.h>

#include <utility>

#include "base/value_names.hpp"
#include "modules/trace.hpp"

namespace actorpp::modules {
namespace {

/// Bypasses the version counter: a pending backward may have saved the buffer, as BatchNorm's does.
void overwrite(const at::Tensor& live, const at::Tensor& with) { live.variable_data().copy_(with); }

}  // namespace

void Buffers::add(const std::string& name, at::Tensor live, at::Tensor stored,
                  at::Tensor partial_sum) {
  live.set_data(stored.to(live.scalar_type(), /*non_blocking=*/false, /*copy=*/true));
  buffers_.push_back({std::move(live), std::move(stored), std::move(partial_sum),
                      fmt::format("buffer {} is beyond {}, and would not be stored exactly", name,
                                  max_whole_buffer_value)});
}

ForwardResult Buffers::during(const Values& inputs, const Context& context,
                              const std::function<ForwardResult()>& forward) {
  if (buffers_.empty()) return forward();
  const bool training = context.mode == Mode::Train;
  if (!training || context.step != step_) {
    for (const Buffer& buffer : buffers_) overwrite(buffer.live, buffer.stored);
    step_ = training ? context.step : -1;
    scored_ = 0;
    before_.clear();
  }
  if (!training) return forward();

  const auto microbatch = inputs.at(value_names::samples)[0].item<int64_t>();
  if (context.recomputing) {
    const Snapshot latest = snapshot();
    restore(before_.at(microbatch));
    ForwardResult result = forward();
    restore(latest);
    return result;
  }
  Snapshot before = snapshot();
  ForwardResult result = forward();
  if (result.backward) {
    before_[microbatch] = std::move(before);
    result.backward = make_backward([this, microbatch, graph = std::move(result.backward)](
                                        const Values& gradients, WeightWork* deferred) {
      before_.erase(microbatch);
      return graph->run(gradients, deferred);
    });
  }
  scored_ += inputs.at(value_names::scored).item<int64_t>();
  // The update takes fp16's loss scale out of gradients, but not out of buffers.
  const double share = inputs.at(value_names::loss_scale).item<double>() / context.loss_scale;
  write_partial_sums(static_cast<double>(scored_) * share, context.last_replica);
  return result;
}

Buffers::Snapshot Buffers::snapshot() const {
  Snapshot copies;
  for (const Buffer& buffer : buffers_) copies.push_back(buffer.live.variable_data().clone());
  return copies;
}

void Buffers::restore(const Snapshot& snapshot) const {
  for (size_t index = 0; index < buffers_.size(); ++index) {
    overwrite(buffers_[index].live, snapshot[index]);
  }
}

// The all-reduce adds the stored value, once, and each replica's weighted change. So a constant
// buffer keeps every bit, and a replica without samples has nothing to write.
void Buffers::write_partial_sums(double weight, bool last_replica) const {
  for (const Buffer& buffer : buffers_) {
    const at::Tensor live = buffer.live.variable_data();
    if (!live.is_floating_point()) {
      at::_assert_async(live.to(at::kLong).abs().le(max_whole_buffer_value).all(),
                        buffer.too_large);
      if (last_replica) buffer.partial_sum.copy_(live);
      continue;
    }
    const at::Tensor change = live.sub(buffer.stored).mul_(weight);
    const at::Tensor partial_sum = last_replica ? change.add(buffer.stored) : change;
    // An infinite value, as in a mask, has no finite change, so it takes the last replica's.
    buffer.partial_sum.copy_(
        partial_sum.where(change.isfinite(), last_replica ? live : at::zeros_like(live)));
  }
}

}  // namespace actorpp::modules
