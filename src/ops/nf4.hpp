#pragma once

#include <ATen/core/Tensor.h>

#include <array>

// QLoRA's 4-bit NormalFloat, rounded as bitsandbytes rounds it. A value is one of 16 levels times
// the largest magnitude in its block. The rules of ops.hpp hold.
namespace actorpp::ops {

inline constexpr std::array<float, 16> nf4_levels = {-1.0F,
                                                     -0.6961928009986877F,
                                                     -0.5250730514526367F,
                                                     -0.39491748809814453F,
                                                     -0.28444138169288635F,
                                                     -0.18477343022823334F,
                                                     -0.09105003625154495F,
                                                     0.0F,
                                                     0.07958029955625534F,
                                                     0.16093020141124725F,
                                                     0.24611230194568634F,
                                                     0.33791524171829224F,
                                                     0.44070982933044434F,
                                                     0.5626170039176941F,
                                                     0.7229568362236023F,
                                                     1.0F};

/// Flat quantized values, from element `first` on.
struct Nf4Values {
  at::Tensor codes;   // bytes, each with an even element in its high half and the next in its low
  at::Tensor maxima;  // fp32, one for each `group` elements
  int64_t group = 0;  // a power of two
  int64_t first = 0;
};

/// The codes of flat fp32 `values`, which are `group` for each of `maxima`.
at::Tensor quantize_nf4(const at::Tensor& values, const at::Tensor& maxima, int64_t group);

/// Fills the contiguous `out`.
void dequantize_nf4(const at::Tensor& out, const Nf4Values& values);

}  // namespace actorpp::ops
