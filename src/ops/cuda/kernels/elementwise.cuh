#pragma once

#include "ops/cuda/kernels/memory.cuh"
#include "ops/cuda/kernels/random.cuh"

namespace actorpp::ops::kernel {

// A thread has a packet of a head's left half, and the same packet of its right half.
template <class T>
__device__ __forceinline__ void run(const Rotate& a) {
  const Index row = own_row();
  const int half = a.width / 2;
  const int packets = (a.width - half + packet - 1) / packet;
  const int column = static_cast<int>(own_packet()) % packets * packet;
  Index head_start = static_cast<int>(own_packet()) / packets * a.width;
  int part = 0;
  for (; part < 3 && head_start >= a.to[part].columns; ++part) head_start -= a.to[part].columns;
  if (part == 3 || row >= a.to[part].rows) return;

  const auto left_of = [&](const Matrix& x) { return columns_of<T>(x, head_start, half); };
  const auto right_of = [&](const Matrix& x) {
    return columns_of<T>(x, head_start + half, a.width - half);
  };
  const Packet<T> left = load<T>(left_of(a.from[part]), row, column);
  const Packet<T> right = load<T>(right_of(a.from[part]), row, column);
  float new_left[packet];
  float new_right[packet];
  if (part < 2 && a.cos.data != nullptr) {
    const Packet<float> cos = load<float>(a.cos, row, column, 1);
    const Packet<float> sin = load<float>(a.sin, row, column);
#pragma unroll
    for (int i = 0; i < packet; ++i) {
      const float signed_sin = a.inverse ? -sin[i] : sin[i];
      new_left[i] = left[i] * cos[i] - right[i] * signed_sin;
      new_right[i] = right[i] * cos[i] + left[i] * signed_sin;
    }
  } else {
#pragma unroll
    for (int i = 0; i < packet; ++i) {
      new_left[i] = left[i];
      new_right[i] = right[i];
    }
  }
  store<T>(left_of(a.to[part]), row, column, new_left);
  store<T>(right_of(a.to[part]), row, column, new_right);
}

struct Activated {
  float value;
  float slope;
};

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1, 1 + fast_exp(-x)); }

template <Activation function>
__device__ __forceinline__ Activated activated(float x) {
  if constexpr (function == Activation::Relu) {
    return {x < 0 ? 0 : x, x > 0 ? 1.0f : 0.0f};
  } else if constexpr (function == Activation::Silu) {
    const float gate = sigmoid(x);
    return {x * gate, gate * (1 + x * (1 - gate))};
  } else if constexpr (function == Activation::GeluTanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2 u).
    constexpr float linear = 1.5957691216057308f;
    constexpr float cubic = 0.044715f * linear;
    const float gate = sigmoid(x * (linear + cubic * x * x));
    return {x * gate, gate + x * gate * (1 - gate) * (linear + 3 * cubic * x * x)};
  } else {
    const float below = 0.5f + 0.5f * erff(x * 0.7071067811865476f);
    return {x * below, below + x * 0.3989422804014327f * fast_exp(-0.5f * x * x)};
  }
}

template <class T, Activation function>
__device__ __forceinline__ void activate_packet(const Activate& a) {
  const Index row = own_row();
  const Index column = own_packet() * packet;
  const Index width = a.gated ? a.input.columns / 2 : a.input.columns;
  if (row >= a.input.rows || column >= width) return;
  const Packet<T> x = load<T>(columns_of<T>(a.input, 0, width), row, column);
  const Packet<T> up =
      a.gated ? load<T>(columns_of<T>(a.input, width, width), row, column) : Packet<T>{};
  float result[packet];
  if (a.gradient.data == nullptr) {
#pragma unroll
    for (int i = 0; i < packet; ++i) {
      result[i] = activated<function>(x[i]).value * (a.gated ? up[i] : 1);
    }
    return store<T>(a.output, row, column, result);
  }
  const Packet<T> gradient = load<T>(a.gradient, row, column);
  float of_up[packet];
#pragma unroll
  for (int i = 0; i < packet; ++i) {
    const Activated y = activated<function>(x[i]);
    result[i] = gradient[i] * y.slope * (a.gated ? up[i] : 1);
    of_up[i] = gradient[i] * y.value;
  }
  store<T>(columns_of<T>(a.output, 0, width), row, column, result);
  if (a.gated) store<T>(columns_of<T>(a.output, width, width), row, column, of_up);
}

template <class T>
__device__ __forceinline__ void run(const Activate& a) {
  switch (a.function) {
    case Activation::Silu:
      return activate_packet<T, Activation::Silu>(a);
    case Activation::Relu:
      return activate_packet<T, Activation::Relu>(a);
    case Activation::GeluTanh:
      return activate_packet<T, Activation::GeluTanh>(a);
    case Activation::GeluErf:
      return activate_packet<T, Activation::GeluErf>(a);
  }
}

template <class T>
__device__ __forceinline__ void run(const DropElements& a) {
  const Index row = own_row();
  const Index column = own_packet() * packet;
  if (row >= a.input.rows || column >= a.input.columns) return;
  const Packet<T> x = load<T>(a.input, row, column);
  const unsigned long key = *address<unsigned long>(a.row_keys, 0, row);
  const unsigned of_row = row_bits(key, 0);
  float result[packet];
#pragma unroll
  for (int i = 0; i < packet; ++i) {
    result[i] = x[i] * dropout_factor(a.rule, of_row, column_bits(key, column + i));
  }
  store<T>(a.output, row, column, result);
}

}  // namespace actorpp::ops::kernel
