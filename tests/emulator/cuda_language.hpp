#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Float8_e4m3fn.h>
#include <torch/headeronly/util/Float8_e5m2.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "tests/emulator/fibers.hpp"

// What the kernels use of CUDA C++, and the instructions of ops/cuda/kernels/ptx.cuh, for fibers.
// The layouts of fragments are those in the PTX manual, under mma.m16n8k16 and ldmatrix.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's own names
#undef __device__
#undef __forceinline__
#undef __shared__
#define __device__
#define __forceinline__ inline
#define __shared__ static thread_local
#define threadIdx emulator::fibers::position.thread
#define blockIdx emulator::fibers::position.block
#define blockDim emulator::fibers::position.block_size
#define gridDim emulator::fibers::position.grid_size

namespace actorpp::ops::kernel {

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline float fast_exp(float x) { return std::exp(x); }
inline void atomicAdd(float* sum, float x) { *sum += x; }
inline void atomicMax(unsigned* most, unsigned x) { *most = std::max(*most, x); }
inline void __syncthreads() { emulator::fibers::synchronize_block(); }

/// Shows the warp `own`, and returns a function from a lane to its value.
template <class T>
auto of_each_lane(const T& own) {
  static_assert(sizeof own <= sizeof(emulator::fibers::Slot));
  return [slots = emulator::fibers::exchange(&own, sizeof own)](unsigned lane) {
    T value;
    std::memcpy(&value, &slots[lane], sizeof value);
    return value;
  };
}

template <class T>
T __shfl_xor_sync(unsigned /*all_lanes*/, T value, int bits) {
  const auto of_lane = of_each_lane(value);
  return of_lane(emulator::fibers::position.lane ^ bits);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

inline unsigned to_bfloat16_pair(float low, float high) {
  return c10::BFloat16(low).x | unsigned{c10::BFloat16(high).x} << 16;
}

inline unsigned to_half_pair(float low, float high) {
  return c10::Half(low).x | unsigned{c10::Half(high).x} << 16;
}

inline float from_half_pair(unsigned pair, bool high) {
  return c10::Half(high ? pair >> 16 : pair, c10::Half::from_bits());
}

inline unsigned to_fp8_pair(float low, float high, bool e5m2) {
  const auto convert = [&](float x) -> unsigned {
    return e5m2 ? c10::Float8_e5m2(std::clamp(x, -57344.0F, 57344.0F)).x
                : c10::Float8_e4m3fn(std::clamp(x, -448.0F, 448.0F)).x;
  };
  return convert(low) | convert(high) << 8;
}

template <bool Transposed>
void ldmatrix(unsigned (&fragments)[4], const void* row) {
  using Row = std::array<uint16_t, 8>;
  const auto row_of = of_each_lane(*static_cast<const Row*>(row));
  const unsigned group = emulator::fibers::position.lane / 4;
  const unsigned pair = emulator::fibers::position.lane % 4 * 2;
  for (unsigned matrix = 0; matrix < 4; ++matrix) {
    const auto element = [&](unsigned index) -> unsigned {
      return Transposed ? row_of(8 * matrix + index)[group] : row_of(8 * matrix + group)[index];
    };
    fragments[matrix] = element(pair) | element(pair + 1) << 16;
  }
}

template <bool Fp16>
void mma(float (&sum)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  const auto of_lane = of_each_lane(std::array{a[0], a[1], a[2], a[3], b0, b1});
  const unsigned lane = emulator::fibers::position.lane;
  const auto low = [](unsigned x) {
    return Fp16 ? from_half_pair(x, false) : __uint_as_float(x << 16);
  };
  const auto dot = [&](unsigned x, unsigned y) {
    return low(x) * low(y) + low(x >> 16) * low(y >> 16);
  };
  for (unsigned member = 0; member < 4; ++member) {
    const auto row = of_lane(lane / 4 * 4 + member);
    for (unsigned element = 0; element < 4; ++element) {
      const auto column = of_lane((lane % 4 * 2 + element % 2) * 4 + member);
      sum[element] += dot(row[element / 2], column[4]) + dot(row[2 + element / 2], column[5]);
    }
  }
}

}  // namespace actorpp::ops::kernel
