#pragma once

#include "ops/cuda/kernels/memory.cuh"
#include "ops/cuda/kernels/reduce.cuh"

// Products of 64 x 64 tiles by a block of four warps, each of which has 16 rows of the result. In
// bf16 and fp16 they run on the tensor cores. All threads of the block make the same calls.
namespace actorpp::ops::kernel {

inline constexpr int tile = Attention::tile;

/// A thread's share of a tile, laid out as `mma` has it.
struct Fragments {
  float values[tile / 8][4];

  static __device__ __forceinline__ int row(int element) {
    return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + element / 2 * 8;
  }
  static __device__ __forceinline__ int column(int fragment, int element) {
    return fragment * 8 + threadIdx.x % 4 * 2 + element % 2;
  }
  /// Calls visit(fragment, element).
  template <class Visit>
  static __device__ __forceinline__ void each(const Visit& visit) {
#pragma unroll
    for (int index = 0; index < tile / 2; ++index) visit(index / 4, index % 4);
  }
};

/// Up to `tile` rows of one head.
template <class T>
struct Rows {
  T* data;
  Index stride;
  int count;
  int width;

  /// How many of a tile's columns there are from `first_column` on.
  __device__ __forceinline__ int columns_from(int first_column) const {
    return width - first_column < tile ? width - first_column : tile;
  }
  __device__ __forceinline__ Matrix matrix() const { return {data, count, width, stride}; }
};

/// In shared memory. The padding spreads a column over the banks.
template <class T>
struct alignas(16) Tile {
  T values[tile][tile + 16 / sizeof(T)];

  /// With zeros where `rows` end.
  __device__ __forceinline__ void fill(const Rows<T>& rows, int first_column) {
    constexpr int across = tile / packet;
    constexpr int down = Attention::max_threads / across;
    const int column = threadIdx.x % across * packet;
    const bool inside = first_column + column < rows.width;
    Packet<T> loaded[tile / down];
#pragma unroll
    for (int j = 0; j < tile / down; ++j) {
      const int row = threadIdx.x / across + j * down;
      loaded[j] = inside && row < rows.count ? load<T>(rows.matrix(), row, first_column + column)
                                             : Packet<T>{};
    }
#pragma unroll
    for (int j = 0; j < tile / down; ++j) {
      *reinterpret_cast<Packet<T>*>(&values[threadIdx.x / across + j * down][column]) = loaded[j];
    }
  }
};

template <class T>
struct Tiles {
  Tile<T> left;
  Tile<T> right;

  /// a @ b.T
  __device__ __forceinline__ Fragments multiply_transposed(const Rows<T>& a, const Rows<T>& b) {
    const int lane = threadIdx.x % 32;
    const int first_row = threadIdx.x / 32 * 16;
    Fragments sum = {};
    for (int first = 0; first < a.width; first += tile) {
      __syncthreads();
      left.fill(a, first);
      right.fill(b, first);
      __syncthreads();
      if (first_row >= a.count) continue;
      if constexpr (sizeof(T) == 2) {
        for (int k = 0; k < a.columns_from(first); k += 16) {
          unsigned of_a[4];
          ldmatrix<false>(of_a, &left.values[first_row + lane % 16][k + lane / 16 * 8]);
#pragma unroll
          for (int n = 0; n < tile; n += 16) {
            if (n >= b.count) break;
            unsigned of_b[4];
            ldmatrix<false>(of_b,
                            &right.values[n + lane % 8 + lane / 16 * 8][k + lane / 8 % 2 * 8]);
            mma<T::is_fp16>(sum.values[n / 8], of_a, of_b[0], of_b[1]);
            mma<T::is_fp16>(sum.values[n / 8 + 1], of_a, of_b[2], of_b[3]);
          }
        }
      } else {
#pragma unroll 1
        for (int k = 0; k < a.columns_from(first); ++k) {
          Fragments::each([&](int n, int e) {
            sum.values[n][e] +=
                left.values[Fragments::row(e)][k] * right.values[Fragments::column(n, e)][k];
          });
        }
      }
    }
    return sum;
  }

  /// sum += a @ b, for a tile of b's columns. `a` has `count` rows, and is finite.
  __device__ __forceinline__ void add_product(Fragments& sum, const Fragments& a, int count,
                                              const Rows<T>& b, int first_column) {
    const int lane = threadIdx.x % 32;
    __syncthreads();
    right.fill(b, first_column);
    if constexpr (sizeof(T) == 4) {
      Fragments::each([&](int n, int e) {
        left.values[Fragments::row(e)][Fragments::column(n, e)] = a.values[n][e];
      });
    }
    __syncthreads();
    if (static_cast<int>(threadIdx.x / 32 * 16) >= count) return;
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int k = 0; k < tile; k += 16) {
        if (k >= b.count) break;
        const float (&low)[4] = a.values[k / 8];
        const float (&high)[4] = a.values[k / 8 + 1];
        const unsigned of_a[4] = {T::pair(low[0], low[1]), T::pair(low[2], low[3]),
                                  T::pair(high[0], high[1]), T::pair(high[2], high[3])};
#pragma unroll
        for (int n = 0; n < tile; n += 16) {
          if (n >= b.columns_from(first_column)) break;
          unsigned of_b[4];
          ldmatrix<true>(of_b, &right.values[k + lane % 16][n + lane / 16 * 8]);
          mma<T::is_fp16>(sum.values[n / 8], of_a, of_b[0], of_b[1]);
          mma<T::is_fp16>(sum.values[n / 8 + 1], of_a, of_b[2], of_b[3]);
        }
      }
    } else {
#pragma unroll 1
      for (int k = 0; k < b.count; ++k) {
        Fragments::each([&](int n, int e) {
          sum.values[n][e] +=
              left.values[Fragments::row(e)][k] * right.values[k][Fragments::column(n, e)];
        });
      }
    }
  }
};

/// Writes a tile of `rows`' columns.
template <class T>
__device__ __forceinline__ void store(const Rows<T>& rows, int first_column, const Fragments& x) {
#pragma unroll
  for (int index = 0; index < tile / 2; index += 2) {
    const int row = Fragments::row(index % 4);
    const float pair[2] = {x.values[index / 4][index % 4], x.values[index / 4][index % 4 + 1]};
    if (row >= rows.count) continue;
    store<T>(rows.matrix(), row, first_column + Fragments::column(index / 4, 0), pair);
  }
}

}  // namespace actorpp::ops::kernel
