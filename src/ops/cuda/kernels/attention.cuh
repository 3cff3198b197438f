#pragma once

#include "ops/cuda/kernels/random.cuh"
#include "ops/cuda/kernels/tiles.cuh"

// FlashAttention's algorithm, for what LibTorch's operators cannot do: dropout that does not depend
// on the layout, and T5's bias without a mask as large as the scores. The backward is two kernels,
// so that the gradients of queries, keys and values need no atomic sums.
namespace actorpp::ops::kernel {

/// In shared memory: what the scores of a tile need to know of their rows and columns.
struct TileEdges {
  unsigned query_bits[tile];
  unsigned key_bits[tile];
  float log_sums[tile];
  float deltas[tile];
};

/// A tile of one sequence's queries against a tile of its keys, in one head.
template <class T>
struct Scores {
  const Attention& a;
  Index first_query;  // the sequence's rows
  int queries;
  Index first_key;
  int keys;
  int head = 0;
  int query = 0;  // where the tiles start within the sequence
  int key = 0;

  static __device__ __forceinline__ Index field(const Attention& a, int column) {
    return *address<Index>(a.sequences, blockIdx.x / a.tiles, column);
  }
  __device__ __forceinline__ explicit Scores(const Attention& arguments)
      : a(arguments),
        first_query(field(a, 0)),
        queries(static_cast<int>(field(a, 1))),
        first_key(field(a, 2)),
        keys(static_cast<int>(field(a, 3))) {}

  __device__ __forceinline__ int query_count() const {
    return queries - query < tile ? queries - query : tile;
  }
  __device__ __forceinline__ int key_count() const { return keys - key < tile ? keys - key : tile; }
  __device__ __forceinline__ Rows<T> query_rows(const Matrix& x) const {
    return {address<T>(x, first_query + query, head * a.width), x.stride, query_count(), a.width};
  }
  __device__ __forceinline__ Rows<T> key_rows(const Matrix& x) const {
    return {address<T>(x, first_key + key, head / a.group * a.width), x.stride, key_count(),
            a.width};
  }
  __device__ __forceinline__ float& of_query(const Matrix& x, int row) const {
    return *address<float>(x, head, first_query + query + row);
  }

  /// The position of the key less that of the query.
  __device__ __forceinline__ int distance(int row, int column) const {
    return key + column - (keys - queries + query + row);
  }
  __device__ __forceinline__ bool is_all_masked() const {
    return a.causal && distance(tile - 1, 0) > 0;
  }
  __device__ __forceinline__ bool is_behind_window() const {
    return a.window > 0 && distance(0, tile - 1) <= -a.window;
  }
  __device__ __forceinline__ float score(float product, int row, int column) const {
    const int ahead = distance(row, column);
    if (row >= query_count() || column >= key_count() || (a.causal && ahead > 0) ||
        (a.window > 0 && ahead <= -a.window)) {
      return -infinity();
    }
    if (a.bias.data == nullptr) return product * a.scale;
    return product * a.scale + widened(*address<T>(a.bias, head, a.bias.columns / 2 + ahead));
  }

  /// Each product that follows starts with a barrier, after which `edges` can be read.
  __device__ __forceinline__ void draw(TileEdges& edges) const {
    const auto dropout_key = static_cast<unsigned long>(field(a, 4));
    const int index = threadIdx.x % tile;
    if (threadIdx.x < tile) {
      edges.query_bits[index] = row_bits(dropout_key, head * field(a, 5) + query + index);
    } else {
      edges.key_bits[index] = column_bits(dropout_key, key + index);
    }
  }
  __device__ __forceinline__ float factor(const TileEdges& edges, int row, int column) const {
    return dropout_factor(a.dropout, edges.query_bits[row], edges.key_bits[column]);
  }
};

/// Starts with the last tile, which under a causal mask has the most keys.
template <class T>
__device__ __forceinline__ Scores<T> own_queries(const Attention& a) {
  Scores<T> scores(a);
  scores.head = blockIdx.y;
  scores.query = (a.tiles - 1 - blockIdx.x % a.tiles) * tile;
  const int oldest = scores.keys - scores.queries + scores.query - a.window + 1;
  if (a.window > 0 && oldest > 0) scores.key = oldest / tile * tile;
  return scores;
}

template <class T>
__device__ __forceinline__ void run(const AttentionForward& a) {
  __shared__ Tiles<T> tiles;
  __shared__ TileEdges edges;
  Scores<T> at = own_queries<T>(a);
  if (at.query >= at.queries) return;
  const int first_column = blockIdx.z * tile;

  Fragments output = {};
  float largest[2] = {-3e38f, -3e38f};  // of this thread's two rows
  float sums[2] = {};
  for (; at.key < at.keys && !at.is_all_masked(); at.key += tile) {
    at.draw(edges);
    Fragments x = tiles.multiply_transposed(at.query_rows(a.query), at.key_rows(a.key));
    float rescale[2] = {largest[0], largest[1]};
    Fragments::each([&](int n, int e) {
      x.values[n][e] = at.score(x.values[n][e], Fragments::row(e), Fragments::column(n, e));
      largest[e / 2] = fmaxf(largest[e / 2], x.values[n][e]);
    });
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      largest[i] = warp_reduce<1, 2>(largest[i], Max{});
      rescale[i] = fast_exp(rescale[i] - largest[i]);
      sums[i] *= rescale[i];
    }
    Fragments::each([&](int n, int e) {
      const float weight = fast_exp(x.values[n][e] - largest[e / 2]);
      sums[e / 2] += weight;
      x.values[n][e] = weight * at.factor(edges, Fragments::row(e), Fragments::column(n, e));
      output.values[n][e] *= rescale[e / 2];
    });
    tiles.add_product(output, x, at.query_count(), at.key_rows(a.value), first_column);
  }

#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float sum = warp_reduce<1, 2>(sums[i], Sum{});
    const int row = Fragments::row(2 * i);
    if (blockIdx.z == 0 && threadIdx.x % 4 == 0 && row < at.query_count()) {
      at.of_query(a.statistics, row) = sum == 0 ? 0 : largest[i] + logf(sum);
    }
    sums[i] = sum == 0 ? 0 : 1 / sum;  // a query that sees no key gets zeros
  }
  Fragments::each([&](int n, int e) { output.values[n][e] *= sums[e / 2]; });
  store(at.query_rows(a.output), first_column, output);
}

/// The dot product of a query's output with its gradient.
template <class T>
__device__ __forceinline__ float delta_of(const Scores<T>& at, int row) {
  float sum = 0;
  for (int column = 0; column < at.a.width; column += packet) {
    const Packet<T> output = load<T>(at.query_rows(at.a.output).matrix(), row, column);
    const Packet<T> gradient = load<T>(at.query_rows(at.a.of_output).matrix(), row, column);
#pragma unroll
    for (int i = 0; i < packet; ++i) sum += output[i] * gradient[i];
  }
  return sum;
}

/// The scores of one diagonal share an element of the bias, so they are summed in shared memory.
template <class T>
__device__ __forceinline__ void add_bias_gradient(const Scores<T>& at, const Fragments& of_scores) {
  __shared__ float diagonals[2 * tile];
  diagonals[threadIdx.x] = 0;
  __syncthreads();
  Fragments::each([&](int n, int e) {
    const float gradient = of_scores.values[n][e];
    if (gradient == 0) return;
    atomicAdd(&diagonals[tile + Fragments::column(n, e) - Fragments::row(e)], gradient);
  });
  __syncthreads();
  const Matrix& of_bias = at.a.of_bias;
  const Index column = of_bias.columns / 2 + at.distance(tile, threadIdx.x);
  if (column < 0 || column >= of_bias.columns || diagonals[threadIdx.x] == 0) return;
  atomicAdd(address<float>(of_bias, at.head, column), diagonals[threadIdx.x]);
}

template <class T>
__device__ __forceinline__ void run(const AttentionQueryBackward& a) {
  __shared__ Tiles<T> tiles;
  __shared__ TileEdges edges;
  Scores<T> at = own_queries<T>(a);
  if (at.query >= at.queries) return;
  const int first_column = blockIdx.z * tile;
  if (const int row = threadIdx.x; row < tile) {
    const bool inside = row < at.query_count();
    edges.log_sums[row] = inside ? at.of_query(a.statistics, row) : 0;
    edges.deltas[row] = inside ? delta_of(at, row) : 0;
    if (inside && blockIdx.z == 0) at.of_query(a.deltas, row) = edges.deltas[row];
  }

  Fragments of_query = {};
  for (; at.key < at.keys && !at.is_all_masked(); at.key += tile) {
    at.draw(edges);
    const Fragments products =
        tiles.multiply_transposed(at.query_rows(a.query), at.key_rows(a.key));
    Fragments x = tiles.multiply_transposed(at.query_rows(a.of_output), at.key_rows(a.value));
    Fragments::each([&](int n, int e) {
      const int row = Fragments::row(e);
      const int column = Fragments::column(n, e);
      x.values[n][e] =
          fast_exp(at.score(products.values[n][e], row, column) - edges.log_sums[row]) *
          (x.values[n][e] * at.factor(edges, row, column) - edges.deltas[row]);
    });
    if (a.of_bias.data != nullptr && blockIdx.z == 0) add_bias_gradient(at, x);
    tiles.add_product(of_query, x, at.query_count(), at.key_rows(a.key), first_column);
  }
  Fragments::each([&](int n, int e) { of_query.values[n][e] *= a.scale; });
  store(at.query_rows(a.of_query), first_column, of_query);
}

// Here the tiles are transposed: a row is a key. Blocks divide the key heads along y.
template <class T>
__device__ __forceinline__ void run(const AttentionKeyBackward& a) {
  __shared__ Tiles<T> tiles;
  __shared__ TileEdges edges;
  Scores<T> at(a);
  at.key = blockIdx.x % a.tiles * tile;
  if (at.key >= at.keys) return;
  const int first_column = blockIdx.z * tile;

  Fragments of_key = {};
  Fragments of_value = {};
  for (int member = 0; member < a.group; ++member) {
    at.head = blockIdx.y * a.group + member;
    for (at.query = 0; at.query < at.queries && !at.is_behind_window(); at.query += tile) {
      if (at.is_all_masked()) continue;
      at.draw(edges);
      if (const int row = threadIdx.x; row < tile) {
        const bool inside = row < at.query_count();
        edges.log_sums[row] = inside ? at.of_query(a.statistics, row) : 0;
        edges.deltas[row] = inside ? at.of_query(a.deltas, row) : 0;
      }
      Fragments kept = tiles.multiply_transposed(at.key_rows(a.key), at.query_rows(a.query));
      Fragments x = tiles.multiply_transposed(at.key_rows(a.value), at.query_rows(a.of_output));
      Fragments::each([&](int n, int e) {
        const int query = Fragments::column(n, e);
        const int key = Fragments::row(e);
        const float probability =
            fast_exp(at.score(kept.values[n][e], query, key) - edges.log_sums[query]);
        kept.values[n][e] = probability * at.factor(edges, query, key);
        x.values[n][e] = kept.values[n][e] * x.values[n][e] - probability * edges.deltas[query];
      });
      tiles.add_product(of_value, kept, at.key_count(), at.query_rows(a.of_output), first_column);
      tiles.add_product(of_key, x, at.key_count(), at.query_rows(a.query), first_column);
    }
  }
  Fragments::each([&](int n, int e) { of_key.values[n][e] *= a.scale; });
  store(at.key_rows(a.of_key), first_column, of_key);
  store(at.key_rows(a.of_value), first_column, of_value);
}

}  // namespace actorpp::ops::kernel
