#include "engine/block_graphs.hpp"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <stdexcept>

#include "base/bytes.hpp"
#include "base/value_names.hpp"
#include "device/failure.hpp"

namespace actorpp {
namespace {

/// All that decides which kernels a block launches. Of the host's values it reads only lengths.
std::string shapes_of(const Values& values) {
  std::string shapes;
  for (const auto& [name, tensor, carries_gradient] : values) {
    write_bytes(shapes, name);
    if (!tensor.is_cpu()) {
      write_bytes(shapes, carries_gradient);
      write_bytes(shapes, tensor.scalar_type());
      write_bytes(shapes, tensor.sizes().vec());
    } else if (name == value_names::lengths || name == value_names::decoder_lengths) {
      const at::Tensor lengths = tensor.contiguous();
      shapes.append(static_cast<const char*>(lengths.const_data_ptr()), lengths.nbytes());
    }
  }
  return shapes;
}

template <class Map>
Values map_device_tensors(const Values& values, const Map& map) {
  Values mapped;
  for (const auto& [name, tensor, carries_gradient] : values) {
    mapped.set(name, tensor.is_cpu() ? tensor : map(tensor), carries_gradient);
  }
  return mapped;
}

/// Views that do not keep the pool from reusing the memory.
Values addresses_of(const Values& values) {
  Values addresses;
  for (const auto& [name, tensor, carries_gradient] : values) {
    const at::Tensor view = tensor.is_cpu() ? at::Tensor()
                                            : at::for_blob(tensor.data_ptr(), tensor.sizes())
                                                  .strides(tensor.strides())
                                                  .options(tensor.options())
                                                  .target_device(tensor.device())
                                                  .make_tensor();
    addresses.set(name, view, carries_gradient);
  }
  return addresses;
}

}  // namespace

bool BlockGraphs::has_one_shape_a_block() const {
  std::map<int, std::string_view> first;
  return std::ranges::all_of(expected_, [&](const Forward& forward) {
    return first.try_emplace(forward.layer, forward.shapes).first->second == forward.shapes;
  });
}

void BlockGraphs::capture_step() {
  postpone();
  phase_ = Phase::Capture;
}

void BlockGraphs::postpone() {
  steady_steps_ = 0;
  steps_to_wait_ *= 2;
}

void BlockGraphs::run(int layer, const Action& action, Values& values,
                      const GraphPool::Work& eager) {
  if (action.kind == ActionKind::Forward) note({layer, action.microbatch, shapes_of(values)});
  const Key key{layer, action.microbatch, action.kind};
  if (replays(layer, action)) return replay(graphs_.at(key), values);
  if (capturing() && !differs_) return capture(key, values, eager);
  copy_out(values);
  eager();
}

void BlockGraphs::note(Forward forward) {
  const size_t index = forwards_.size();
  differs_ = differs_ || index >= expected_.size() || forward != expected_[index];
  if (phase_ == Phase::Replay && !differs_) replayed_.emplace(forward.layer, forward.microbatch);
  forwards_.push_back(std::move(forward));
}

bool BlockGraphs::replays(int layer, const Action& action) const {
  return replayed_.contains({layer, action.microbatch}) &&
         graphs_.contains({layer, action.microbatch, action.kind});
}

void BlockGraphs::capture(const Key& key, Values& values, const GraphPool::Work& eager) {
  if (!std::exchange(in_pool_, true)) {
    values = map_device_tensors(values, [&](const at::Tensor& each) { return pool_->copy(each); });
  }
  Graph graph{addresses_of(values)};
  try {
    graph.replay = pool_->capture(eager);
  } catch (const std::exception& error) {
    throw std::runtime_error("cannot capture a CUDA graph; ACTORPP_CUDA_GRAPHS=0 does without: " +
                             text_of(error));
  }
  graph.outputs = addresses_of(values);
  graph.replay();
  graphs_.emplace(key, std::move(graph));
}

void BlockGraphs::replay(const Graph& graph, Values& values) {
  for (const Value& input : graph.inputs) {
    if (!input.tensor.defined()) continue;
    const at::Tensor given = values.at(input.name);
    if (given.const_data_ptr() != input.tensor.const_data_ptr()) input.tensor.copy_(given);
  }
  graph.replay();
  Values outputs;
  for (const auto& [name, tensor, carries_gradient] : graph.outputs) {
    outputs.set(name, tensor.defined() ? tensor : values.at(name), carries_gradient);
  }
  values = std::move(outputs);
  in_pool_ = true;
}

void BlockGraphs::copy_out(Values& values) {
  if (!std::exchange(in_pool_, false)) return;
  values = map_device_tensors(values, [](const at::Tensor& each) { return each.clone(); });
}

void BlockGraphs::end_step() {
  const bool differed = std::exchange(differs_, false) || forwards_.size() != expected_.size();
  std::vector<Forward> forwards = std::exchange(forwards_, {});
  replayed_.clear();
  // One short batch, as at an epoch's end, is not worth another capture.
  const bool differed_twice = std::exchange(last_step_differed_, differed) && differed;
  if (phase_ == Phase::Replay && !differed_twice) return;
  if (phase_ == Phase::Capture && !differed) {
    phase_ = Phase::Replay;
    return;
  }
  if (phase_ != Phase::Eager) clear();
  steady_steps_ = forwards.empty() ? 0 : differed ? 1 : steady_steps_ + 1;
  expected_ = std::move(forwards);
}

void BlockGraphs::clear() {
  graphs_.clear();
  pool_->clear();
  phase_ = Phase::Eager;
  steady_steps_ = 0;
}

}  // namespace actorpp
