#pragma once

#include "ops/cuda/kernels/memory.cuh"
#include "ops/cuda/kernels/reduce.cuh"

namespace actorpp::ops::kernel {

/// Packets that a thread has in flight.
inline constexpr int softmax_loads = 2;

/// From one pass, in which each thread rescales its sum whenever it meets a larger logit.
template <class T>
__device__ __forceinline__ double log_sum_exp(const Matrix& logits, Index row, Index first,
                                              Index step) {
  float largest = -3e38f;  // finite, so that a thread without columns subtracts no infinities
  float sum = 0;
  for (Index column = first; column < logits.columns; column += softmax_loads * step) {
    Packet<T> values[softmax_loads];
#pragma unroll
    for (int j = 0; j < softmax_loads; ++j) {
      values[j] = load<T>(logits, row, column + j * step, -infinity());
    }
    const float before = largest;
#pragma unroll
    for (int i = 0; i < softmax_loads * packet; ++i) {
      largest = fmaxf(largest, values[i / packet][i % packet]);
    }
    sum *= fast_exp(before - largest);
#pragma unroll
    for (int i = 0; i < softmax_loads * packet; ++i) {
      sum += fast_exp(values[i / packet][i % packet] - largest);
    }
  }
  const float of_row = block_reduce(largest, Max{});
  sum = block_reduce(sum * fast_exp(largest - of_row), Sum{});
  return static_cast<double>(of_row) + logf(sum);
}

template <class T>
__device__ __forceinline__ void run(const Softmax& a) {
  const Index row = blockIdx.x;
  const Index step = blockDim.x * packet;
  // With a vocabulary such as GPT-2's 50,257 few rows are aligned, so packets start before the row.
  const Index lead = reinterpret_cast<unsigned long>(address<T>(a.logits, row)) % 16 / sizeof(T);
  const Index first = threadIdx.x * packet - lead;
  const bool scored = a.targets.data != nullptr;
  const Index target = scored ? *address<Index>(a.targets, 0, row) : 0;
  const bool writes_results = threadIdx.x == 0 && a.results.data != nullptr;
  const float target_logit =
      writes_results && scored ? widened(*address<T>(a.logits, row, target)) : 0;

  const double log_sum = a.shifts.data != nullptr ? *address<double>(a.shifts, 0, row)
                                                  : log_sum_exp<T>(a.logits, row, first, step);
  if (writes_results) *address<double>(a.results, 0, row) = log_sum - target_logit;
  if (!a.logits.written) return;

  // Backwards, as the row's end is the likeliest to be in the cache still.
  const auto shift = static_cast<float>(log_sum);
  const Index last = first + (a.logits.columns + lead - 1) / step * step;
  for (Index column = last; column >= first; column -= softmax_loads * step) {
    Packet<T> values[softmax_loads];
#pragma unroll
    for (int j = 0; j < softmax_loads; ++j) values[j] = load<T>(a.logits, row, column - j * step);
#pragma unroll
    for (int j = 0; j < softmax_loads; ++j) {
      float gradient[packet];
#pragma unroll
      for (int i = 0; i < packet; ++i) gradient[i] = a.scale * fast_exp(values[j][i] - shift);
      store<T>(a.logits, row, column - j * step, gradient);
    }
  }
  if (!scored) return;
  __syncthreads();  // the thread that has just written the target's element
  if (threadIdx.x == 0) {
    const float gradient = a.scale * expm1f(static_cast<float>(target_logit - log_sum));
    *address<T>(a.logits, row, target) = narrowed<T>(gradient);
  }
}

}  // namespace actorpp::ops::kernel
