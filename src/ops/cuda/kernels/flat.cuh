#pragma once

#include "ops/cuda/kernels/memory.cuh"
#include "ops/cuda/kernels/reduce.cuh"

// Passes over flat buffers.
namespace actorpp::ops::kernel {

template <class T>
__device__ __forceinline__ void run(const Reduce& a) {
  constexpr int count = 16 / sizeof(T);
  constexpr int loads = 4;
  const Index lead = reinterpret_cast<unsigned long>(a.input.data) % 16 / sizeof(T);
  const Index step = blockDim.x * count;
  double squares = 0;
  unsigned largest = 0;
  for (Index column = blockIdx.x * loads * step + threadIdx.x * count - lead;
       column < a.input.columns; column += gridDim.x * loads * step) {
    Packet<T, count> values[loads];
#pragma unroll
    for (int j = 0; j < loads; ++j) values[j] = load<T, count>(a.input, 0, column + j * step);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < loads * count; ++i) {
      const float value = values[i / count][i % count];
      sum += value * value;
      largest = Max{}(largest, magnitude_bits(value));
    }
    if (!a.maximum) squares += sum;
  }
  if (a.maximum) {
    largest = block_reduce(largest, Max{});
    if (threadIdx.x == 0) *address<unsigned>(a.partials, 0, blockIdx.x) = largest;
  } else {
    squares = block_reduce(squares, Sum{});
    if (threadIdx.x == 0) *address<double>(a.partials, 0, blockIdx.x) = squares;
  }
}

/// Clips, updates, zeroes the gradient and writes the copy of type T, all in one pass.
template <class T>
__device__ __forceinline__ void run(const AdamW& a) {
  constexpr int count = fp32_packet;
  const Index lead = reinterpret_cast<unsigned long>(a.weight.data) % 16 / sizeof(float);
  const Index column = (static_cast<Index>(blockIdx.x) * blockDim.x + threadIdx.x) * count - lead;
  if (column >= a.weight.columns) return;
  const auto old_weight = load<float, count>(a.weight, 0, column);
  const auto gradients = load<float, count>(a.gradient, 0, column);
  const auto old_average = load<float, count>(a.average, 0, column);
  const auto old_squares = load<float, count>(a.square_average, 0, column);
  float weight[count];
  float average[count];
  float squares[count];
#pragma unroll
  for (int i = 0; i < count; ++i) {
    const float gradient = gradients[i] * a.gradient_scale;
    average[i] = old_average[i] + (gradient - old_average[i]) * a.one_minus_beta1;
    squares[i] = old_squares[i] * a.beta2 + a.one_minus_beta2 * gradient * gradient;
    const float denominator = sqrtf(squares[i]) / a.bias_correction2_sqrt + a.epsilon;
    weight[i] = old_weight[i] * a.decay_factor - a.step_size * (average[i] / denominator);
  }
  const float zeros[count] = {};
  store<float>(a.weight, 0, column, weight);
  store<float>(a.gradient, 0, column, zeros);
  store<float>(a.average, 0, column, average);
  store<float>(a.square_average, 0, column, squares);
  if (a.rounded.data != nullptr) store<T>(a.rounded, 0, column, weight);
}

}  // namespace actorpp::ops::kernel
