#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "program/shard_layout.hpp"

namespace actorpp {

/// Elements of one shard of one FSDP unit that a worker keeps in the same places.
struct Segment {
  Range range;  // of the bucket
  int unit = 0;
  bool own = true;  // of another worker's shard there is only `readable`
  bool weights_offloaded = false;
  bool state_offloaded = false;  // if so, the CPU updates it

  at::Tensor readable;  // the weights, in the type that layers read
  /// In fp32: the optimizer's, and the weights, which are `readable` itself in an fp32 run.
  /// So are frozen weights, in whichever type.
  std::map<std::string_view, at::Tensor> slots;

  /// Of a tensor that holds this segment, those `elements` of the bucket.
  at::Tensor part(const at::Tensor& tensor, Range elements) const {
    return tensor.narrow(0, elements.first - range.first, elements.count);
  }
};

/// The segments that `layout` asks for, ascending and without their tensors. None is empty.
std::vector<Segment> segments_of(const ShardLayout& layout, int64_t elements);

}  // namespace actorpp
