#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "spec/model_spec.hpp"

// What a model's precision means for its layers.
namespace actorpp {

/// The hardware multiplies fp8 matrices only if their sides are multiples of this.
inline constexpr int64_t fp8_multiple = 16;
/// Under blockwise scaling, this many neighbours in a product's sum share a scale.
inline constexpr int64_t fp8_block = 128;

/// In NF4, this many neighbours of a whole matrix share a scale.
inline constexpr int64_t nf4_block = 64;

/// Of an element of the buffer that layers read a bucket from.
int64_t stored_element_bytes(const ModelSpec& spec, const BucketSpec& bucket);

std::string_view precision_name(Topology::Precision precision);

/// Of an element of an activation, or of a weight as layers read it.
int64_t activation_bytes(const ModelSpec& spec);

/// Decided by the whole model's widths. The head and the adapters never run in fp8.
bool runs_in_fp8(const ModelSpec& spec, const LayerSpec& layer, const LinearSpec& linear);

/// In an fp8 run, the blocks' linears whose widths do not fit, as "mlp.down_proj (43 to 32)".
std::vector<std::string> linears_left_in_bf16(const ModelSpec& spec);

/// The buffer [2, history] with the largest input and output gradient of each step, newest first.
/// Its length is in its name, so that a run with another length starts a new one.
std::string amax_history_name(const ModelSpec& spec, const LinearSpec& linear);

}  // namespace actorpp
