#pragma once

#include "ops/cuda/kernels/memory.cuh"
#include "ops/cuda/kernels/reduce.cuh"

namespace actorpp::ops::kernel {

// The passes after the first read the row from the cache.
template <class T>
__device__ __forceinline__ void run(const NormForward& a) {
  const Index row = blockIdx.x;
  const Index width = a.input.columns;
  const Index first = threadIdx.x * packet;
  const Index step = blockDim.x * packet;
  const Matrix& x = a.sum.data != nullptr ? a.sum : a.input;

  float total = 0;  // of the elements, or of their squares
  for (Index column = first; column < width; column += step) {
    Packet<T> values = load<T>(a.input, row, column);
    if (a.sum.data != nullptr) {
      const Packet<T> residual = load<T>(a.residual, row, column);
      float sum[packet];
#pragma unroll
      for (int i = 0; i < packet; ++i) sum[i] = values[i] + residual[i];
      store<T>(a.sum, row, column, sum);
      values = packed<T>(sum);  // as the backward will read it
    }
#pragma unroll
    for (int i = 0; i < packet; ++i) total += a.centers ? values[i] : values[i] * values[i];
  }
  total = block_reduce(total, Sum{});

  const float mean = a.centers ? total / width : 0;
  if (a.centers) {
    total = 0;
    for (Index column = first; column < width; column += step) {
      const Packet<T> values = load<T>(x, row, column);
#pragma unroll
      for (int i = 0; i < packet; ++i) {
        if (column + i < width) total += (values[i] - mean) * (values[i] - mean);
      }
    }
    total = block_reduce(total, Sum{});
  }
  const float factor = rsqrtf(total / width + a.epsilon);
  if (threadIdx.x == 0) {
    *address<float>(a.statistics, row, 0) = mean;
    *address<float>(a.statistics, row, 1) = factor;
  }

  for (Index column = first; column < width; column += step) {
    const Packet<T> values = load<T>(x, row, column);
    const Packet<T> weight = load<T>(a.weight, 0, column);
    const Packet<T> bias = a.bias.data != nullptr ? load<T>(a.bias, 0, column) : Packet<T>{};
    float output[packet];
#pragma unroll
    for (int i = 0; i < packet; ++i) output[i] = (values[i] - mean) * factor * weight[i] + bias[i];
    store<T>(a.output, row, column, output);
  }
}

template <class T>
__device__ __forceinline__ void run(const NormBackward& a) {
  const Index width = a.input.columns;
  const Index own = (blockIdx.x * blockDim.x + threadIdx.x) * packet;
  const bool centers = a.of_bias.data != nullptr;
  const float per_column = 1.0f / width;
  const Packet<T> weight = load<T>(a.weight, 0, own);
  float of_weight[packet] = {};
  float of_bias[packet] = {};

  for (Index row = blockIdx.y; row < a.input.rows; row += gridDim.y) {
    const Packet<T> gradient = load<T>(a.gradient, row, own);
    const Packet<T> input = load<T>(a.input, row, own);
    const Packet<T> addend = a.addend.data != nullptr ? load<T>(a.addend, row, own) : Packet<T>{};
    const float mean = *address<float>(a.statistics, row, 0);
    const float factor = *address<float>(a.statistics, row, 1);

    float weighted_sum = 0;
    float projection = 0;  // of the weighted gradient on the normalized input
    const auto add = [&](const Packet<T>& of_output, const Packet<T>& x, const Packet<T>& scales) {
#pragma unroll
      for (int i = 0; i < packet; ++i) {
        weighted_sum += of_output[i] * scales[i];
        projection += of_output[i] * scales[i] * (x[i] - mean);
      }
    };
    add(gradient, input, weight);
    // The sums need the columns of the other blocks along x too.
    for (Index column = threadIdx.x * packet; column < width; column += blockDim.x * packet) {
      if (column == own) continue;
      add(load<T>(a.gradient, row, column), load<T>(a.input, row, column),
          load<T>(a.weight, 0, column));
    }
    projection = block_reduce(projection, Sum{}) * factor * per_column;
    const float weighted_mean = centers ? block_reduce(weighted_sum, Sum{}) * per_column : 0;

    float of_input[packet];
#pragma unroll
    for (int i = 0; i < packet; ++i) {
      const float normalized = (input[i] - mean) * factor;
      of_input[i] =
          (gradient[i] * weight[i] - normalized * projection - weighted_mean) * factor + addend[i];
      of_weight[i] += gradient[i] * normalized;
      of_bias[i] += gradient[i];
    }
    store<T>(a.of_input, row, own, of_input);
  }
  store<float>(a.of_weight, blockIdx.y, own, of_weight);
  if (centers) store<float>(a.of_bias, blockIdx.y, own, of_bias);
}

template <class T>
__device__ __forceinline__ void run(const AddRows& a) {
  constexpr int lanes = AddRows::columns / packet;  // along a row
  __shared__ float of_warp[AddRows::max_threads / 32][AddRows::columns];
  const Index first = static_cast<Index>(blockIdx.x) * AddRows::columns;
  const int offset = threadIdx.x % lanes * packet;

  float sums[packet] = {};
#pragma unroll 4
  for (Index row = threadIdx.x / lanes; row < a.rows.rows; row += blockDim.x / lanes) {
    const Packet<T> values = load<T>(a.rows, row, first + offset);
#pragma unroll
    for (int i = 0; i < packet; ++i) sums[i] += values[i];
  }
#pragma unroll
  for (int i = 0; i < packet; ++i) {
    const float sum = warp_reduce<lanes>(sums[i], Sum{});
    if (threadIdx.x % 32 < lanes) of_warp[threadIdx.x / 32][offset + i] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= AddRows::columns || first + threadIdx.x >= a.sum.columns) return;
  float sum = 0;
  for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) sum += of_warp[warp][threadIdx.x];
  *address<float>(a.sum, 0, first + threadIdx.x) += sum;
}

}  // namespace actorpp::ops::kernel
