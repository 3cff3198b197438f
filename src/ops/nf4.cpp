#include "ops/nf4.hpp"

#include <ATen/Dispatch.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include <algorithm>

#include "device/device.hpp"
#include "device/operator_scope.hpp"
#include "ops/cpu/support.hpp"
#include "ops/cuda/kernel_table.hpp"

namespace actorpp::ops {
namespace {

constexpr std::array<float, nf4_levels.size() - 1> nf4_midpoints = [] {
  std::array<float, nf4_levels.size() - 1> midpoints{};
  for (size_t at = 0; at < midpoints.size(); ++at) {
    midpoints[at] = (nf4_levels[at] + nf4_levels[at + 1]) / 2;
  }
  return midpoints;
}();

/// A byte for each of the flat `scaled`, which has a multiple of `run` elements.
template <int run>
at::Tensor nearest_levels(const at::Tensor& scaled) {
  if (!scaled.is_cpu()) {
    const at::Tensor bounds =
        upload(at::tensor(at::ArrayRef<float>(nf4_midpoints)), scaled.device());
    return at::bucketize(scaled, bounds, /*out_int32=*/true).to(at::kByte);
  }
  // Counting in runs of a fixed length vectorizes, which ATen's binary search does not.
  const at::Tensor levels = scaled.new_empty(scaled.sizes(), at::kByte);
  const auto* from = scaled.const_data_ptr<float>();
  auto* to = levels.data_ptr<uint8_t>();
  cpu::parallel_for(scaled.numel() / run, int64_t{4} * run, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * run; first < end * run; first += run) {
      std::array<int, run> counts{};
      for (const float bound : nf4_midpoints) {
        for (int at = 0; at < run; ++at) counts[at] += from[first + at] > bound ? 1 : 0;
      }
      std::ranges::copy(counts, to + first);
    }
  });
  return levels;
}

template <class T>
void dequantize_on_cpu(T* out, int64_t count, const Nf4Values& values) {
  const auto* codes = values.codes.const_data_ptr<uint8_t>();
  const auto* maxima = values.maxima.const_data_ptr<float>();
  const int64_t group = values.group;
  const int64_t first = values.first;
  const int64_t first_group = first / group;
  const int64_t groups = (first + count + group - 1) / group - first_group;
  cpu::parallel_for(groups, group, [&](int64_t begin, int64_t end) {
    std::array<T, nf4_levels.size()> table{};
    for (int64_t index = first_group + begin; index < first_group + end; ++index) {
      for (size_t code = 0; code < table.size(); ++code)
        table[code] = nf4_levels[code] * maxima[index];
      const int64_t last = std::min((index + 1) * group, first + count);
      int64_t at = std::max(index * group, first);
      if (at % 2 != 0) {
        out[at - first] = table[codes[at / 2] & 15];
        ++at;
      }
      for (; at + 1 < last; at += 2) {
        const uint8_t pair = codes[at >> 1];
        out[at - first] = table[pair >> 4];
        out[at - first + 1] = table[pair & 15];
      }
      if (at < last) out[at - first] = table[codes[at / 2] >> 4];
    }
  });
}

}  // namespace

at::Tensor quantize_nf4(const at::Tensor& values, const at::Tensor& maxima, int64_t group) {
  constexpr int run = 16;
  constexpr double least_maximum = 1e-38;  // a block of zeros stays zeros
  const int64_t count = values.numel();
  at::Tensor scaled = values.view({-1, group})
                          .mul(maxima.clamp_min(least_maximum).reciprocal_().unsqueeze(1))
                          .flatten();
  if (count % run != 0) scaled = at::cat({scaled, scaled.new_zeros({run - count % run})});
  const at::Tensor pairs = nearest_levels<run>(scaled).view({-1, 2}).narrow(0, 0, (count + 1) / 2);
  return pairs.select(1, 1).add(pairs.select(1, 0), 16);
}

void dequantize_nf4(const at::Tensor& out, const Nf4Values& values) {
  if (out.numel() == 0) return;
  const OperatorScope scope("dequantize", 0, out, out.numel() / 2);
  if (!out.is_cpu()) return cuda::kernels_for(out).dequantize_nf4(out, values);
  AT_DISPATCH_FLOATING_TYPES_AND2(
      at::kBFloat16, at::kHalf, out.scalar_type(), "dequantize_nf4",
      [&] { dequantize_on_cpu(out.data_ptr<scalar_t>(), out.numel(), values); });
}

}  // namespace actorpp::ops
