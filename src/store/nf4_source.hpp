#pragma once

#include <memory>

#include "store/tensor_source.hpp"

// NF4's blocks are those of the whole matrix, so that no layout changes how a weight is rounded.
namespace actorpp {

/// For each element of a weight, the largest magnitude in its block. Never stored.
inline constexpr std::string_view block_maximum_slot = "block_maximum";

/// The same tensors, and that slot.
std::shared_ptr<const TensorSource> with_block_maxima(std::shared_ptr<const TensorSource> source);

/// The same tensors, with the quantized parameters' weights as layers read them.
std::shared_ptr<const TensorSource> rounded_to_nf4(std::shared_ptr<const TensorSource> source);

}  // namespace actorpp
