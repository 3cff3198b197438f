#pragma once

#include <functional>
#include <span>

#include "store/tensor_source.hpp"
#include "zero/segment.hpp"

namespace actorpp {

using FillSlice = std::function<void(const TensorSlice&)>;

/// Splits `values`, which are those `elements` of the bucket, where its tensors end.
std::vector<TensorSlice> slices_of(const BucketSpec& bucket, std::string_view slot, Range elements,
                                   const at::Tensor& values);

/// Fills the own segments of a bucket that has no master weights. A few megabytes at a time pass
/// through fp32 on `device`, and are rounded or quantized there.
void load_frozen(const BucketSpec& bucket, std::span<const Segment> segments, at::Device device,
                 const FillSlice& fill);

}  // namespace actorpp
