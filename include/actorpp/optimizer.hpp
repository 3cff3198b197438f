#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace actorpp {

/// Elements of one parameter, as flat fp32 tensors of one length. Under ZeRO, offload or tensor
/// parallelism they are not all of it, so an update should treat each element alone.
struct ParameterUpdate {
  std::string_view name;
  std::span<const int64_t> shape;  // of the whole parameter
  at::Tensor weight;               // to change in place
  at::Tensor gradient;             // after clipping
  std::vector<at::Tensor> state;   // by `Optimizer::state`; they start at zero
  double lr = 0;                   // after [optimizer]'s schedule, and its group's lr_scale
  int64_t number = 1;              // of this update, from 1
  double weight_decay = 0;         // [optimizer]'s or its group's, for `update` to apply
};

/// Takes the place of `optimizer.name`. Its state is sharded, saved and moved as AdamW's is.
struct Optimizer {
  std::vector<std::string> state;                      // a name for each tensor that it keeps
  std::function<void(const ParameterUpdate&)> update;  // called on several threads at once
};

}  // namespace actorpp
