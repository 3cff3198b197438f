#include "ops/cpu/simd/entries.hpp"
#include "ops/cpu/simd/math.hpp"
#include "ops/cpu/simd/random.hpp"
#include "ops/cpu/simd/tiles.hpp"

// Attention one block of scores at a time, with a running softmax. Blocks are transposed, so that
// each lane is a query: the softmax then needs no sum across lanes, and keys and values are read
// where they lie.
namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET {
namespace {

constexpr int64_t block_queries = 64;  // also the stride of every transposed buffer
constexpr int64_t block_keys = 48;
constexpr int64_t diagonal_keys = 16;

struct Workspace {
  int64_t stride;     // the head's width, in whole vectors
  float* query_rows;  // [queries, stride], scaled
  float* rows;        // [queries, stride]: the output's gradient, or a result on its way out
  float* query;       // [width, queries], scaled
  float* of_output;   // [width, queries]
  float* result;      // [width, queries]: the output, or the query's gradient
  float* scores;      // [keys, queries]
  float* of_scores;   // [keys, queries]
  float* shift;       // [queries]: what is taken from a score before its exponential
  float* total;       // [queries]: of the exponentials, or of output times its gradient
  float* bias;        // by query - key position, which rises along the lanes; points at 0
  float* of_bias;
};

int64_t bias_floats(const AttentionHead& head) {
  return head.bias != nullptr ? head.queries + head.keys + lanes : 0;
}

Workspace prepare(const AttentionHead& head, float* scratch) {
  const auto take = [&](int64_t rows) {
    return (scratch += rows * block_queries) - rows * block_queries;
  };
  const int64_t stride = round_up(head.width, lanes);
  Workspace space{stride,       take(stride),     take(stride),     take(stride), take(stride),
                  take(stride), take(block_keys), take(block_keys), take(1),      take(1)};
  if (head.bias != nullptr) {
    __builtin_memset(scratch, 0, 2 * bias_floats(head) * sizeof(float));
    space.bias = scratch + head.queries;
    space.of_bias = space.bias + bias_floats(head);
    for (int64_t lag = 1 - head.queries; lag < head.keys; ++lag) space.bias[lag] = head.bias[-lag];
  }
  return space;
}

struct Block {
  int64_t first_query;
  int64_t queries;
  int64_t position;  // of the first query
  int64_t first_key;
  int64_t keys;
  int64_t first_lane;  // the queries before it see none of these keys
  int64_t lane_count;  // from first_lane on, in whole vectors
  int64_t oldest_key;  // that the first query sees
};

ConstRows from_row(ConstRows rows, int64_t row) {
  return {rows.data + row * rows.stride, rows.stride};
}
Rows from_row(Rows rows, int64_t row) { return {rows.data + row * rows.stride, rows.stride}; }

/// Loads the queries from `first` on.
Block start_queries(const AttentionHead& head, const Workspace& space, int64_t first) {
  const int64_t queries = smaller(block_queries, head.queries - first);
  pack({space.query_rows, space.stride}, from_row(head.query, first), queries, head.width,
       head.scale);
  pack_transposed({space.query, block_queries}, {space.query_rows, space.stride}, queries,
                  head.width);
  const int64_t position = head.keys - head.queries + first;
  const int64_t oldest = head.window > 0 ? larger<int64_t>(position - head.window + 1, 0) : 0;
  return {.first_query = first,
          .queries = queries,
          .position = position,
          .first_key = oldest,
          .oldest_key = oldest};
}

/// Moves on to the next keys that these queries see, if there are any.
bool next_keys(const AttentionHead& head, Block& block) {
  block.first_key += block.keys;
  const int64_t end = head.causal ? block.position + block.queries : head.keys;
  // The keys up to the first vector of queries are seen by every vector.
  const int64_t shared_end = head.causal ? block.position + diagonal_keys : end;
  block.keys =
      smaller(end - block.first_key, block.first_key < shared_end
                                         ? smaller(block_keys, shared_end - block.first_key)
                                         : diagonal_keys);
  block.first_lane =
      head.causal ? larger<int64_t>(block.first_key - block.position, 0) / lanes * lanes : 0;
  block.lane_count = round_up(block.queries, lanes) - block.first_lane;
  return block.keys > 0;
}

/// out[keys, queries] = by_key[keys, width] @ transposed[width, queries]
void pair_up(const AttentionHead& head, const Block& block, float* out, ConstRows by_key,
             const float* transposed) {
  multiply_tiles({.out = {out + block.first_lane, block_queries},
                  .a = {from_row(by_key, block.first_key).data, by_key.stride, 1},
                  .b = {transposed + block.first_lane, block_queries, 1},
                  .rows = block.keys,
                  .columns = block.lane_count,
                  .depth = head.width});
}

/// result[width, queries] += by_key[keys, width]^T @ weights[keys, queries]
void sum_over_keys(const AttentionHead& head, const Block& block, float* result, ConstRows by_key,
                   const float* weights) {
  multiply_tiles({.out = {result + block.first_lane, block_queries},
                  .a = {from_row(by_key, block.first_key).data, 1, by_key.stride},
                  .b = {weights + block.first_lane, block_queries, 1},
                  .addend = {result + block.first_lane, block_queries},
                  .rows = head.width,
                  .columns = block.lane_count,
                  .depth = block.keys});
}

/// by_key[keys, width] += weights[keys, queries] @ by_query[queries, width]
void sum_over_queries(const AttentionHead& head, const Block& block, Rows by_key,
                      const float* weights, ConstRows by_query) {
  const Rows out = from_row(by_key, block.first_key);
  multiply_tiles({.out = out,
                  .a = {weights + block.first_lane, block_queries, 1},
                  .b = {from_row(by_query, block.first_lane).data, by_query.stride, 1},
                  .addend = {out.data, out.stride},
                  .rows = block.keys,
                  .columns = head.width,
                  .depth = block.queries - block.first_lane});
}

/// Calls body(offset within the block, query - key position) for a vector of queries and each key.
template <class Body>
[[gnu::always_inline]] inline void each_key(const Block& block, int64_t lane, Body body) {
  const int64_t lag = block.position + lane - block.first_key;
  const int64_t keys = block.keys;
  for (int64_t key = 0; key < keys; ++key) body(key * block_queries + lane, lag - key);
}

void compute_scores(const AttentionHead& head, const Workspace& space, const Block& block) {
  float* scores = space.scores;
  pair_up(head, block, scores, head.key, space.query);
  for (int64_t lane = block.first_lane; lane < block.queries; lane += lanes) {
    if (head.bias != nullptr) {
      each_key(block, lane, [=, bias = space.bias](int64_t at, int64_t lag) {
        store(scores + at, load(scores + at) + load(bias + lag));
      });
    }
    if (head.window > 0 && block.position + lane + lanes - block.first_key > head.window) {
      each_key(block, lane, [=, window = head.window](int64_t at, int64_t lag) {
        if (lag + lanes <= window) return;
        store(scores + at, lane_numbers() < static_cast<int>(window - lag) ? load(scores + at)
                                                                           : broadcast(-infinity));
      });
    }
    if (head.causal && block.position + lane < block.first_key + block.keys - 1) {
      each_key(block, lane, [=](int64_t at, int64_t lag) {
        if (lag >= 0) return;
        store(scores + at,
              lane_numbers() < static_cast<int>(-lag) ? broadcast(-infinity) : load(scores + at));
      });
    }
  }
}

/// Calls body(offset within the block, dropout's factors) for a vector of queries and each key.
template <class Body>
[[gnu::always_inline]] inline void each_factor(const AttentionHead& head, const Block& block,
                                               int64_t lane, Body body) {
  const DropoutMask mask = head.dropout;
  if (mask.probability == 0) {
    return each_key(block, lane, [&](int64_t at, int64_t) { body(at, broadcast(1)); });
  }
  const Words rows =
      row_bits(mask.key, counting_from(head.first_dropout_row + block.first_query + lane));
  auto key = static_cast<uint32_t>(block.first_key);
  each_key(block, lane, [&](int64_t at, int64_t) {
    body(at, dropout_factors(mask, rows ^ column_bits(mask.key, key++)));
  });
}

void scale_result(const AttentionHead& head, float* result, Floats factor) {
  for (int64_t row = 0; row < head.width; ++row, result += block_queries)
    store(result, load(result) * factor);
}

/// Turns scores into weights under the largest score so far, and brings earlier sums under it too.
void advance_softmax(const AttentionHead& head, const Workspace& space, const Block& block,
                     int64_t lane) {
  float* scores = space.scores;
  const Floats old_largest = load(space.shift + lane);
  Floats largest = old_largest;
  each_key(block, lane, [&](int64_t at, int64_t) { largest = larger(largest, load(scores + at)); });
  Floats total{};
  each_factor(head, block, lane, [&](int64_t at, Floats factor) {
    const Floats weight = exponential(load(scores + at) - largest);
    total += weight;
    store(scores + at, weight * factor);
  });
  store(space.shift + lane, largest);
  if (block.first_key > block.oldest_key) {
    const Floats correction = exponential(old_largest - largest);
    total += load(space.total + lane) * correction;
    scale_result(head, space.result + lane, correction);
  }
  store(space.total + lane, total);
}

/// Turns scores into probabilities after dropout, and the gradient of those into the scores'.
void softmax_backward(const AttentionHead& head, const Workspace& space, const Block& block,
                      int64_t lane) {
  float* scores = space.scores;
  float* of_scores = space.of_scores;
  const Floats shift = load(space.shift + lane);
  const Floats total = load(space.total + lane);
  each_factor(head, block, lane, [=](int64_t at, Floats factor) {
    const Floats probability = exponential(load(scores + at) - shift);
    store(scores + at, probability * factor);
    store(of_scores + at, probability * (load(of_scores + at) * factor - total));
  });
}

void write_result(const AttentionHead& head, const Workspace& space, const Block& block, Rows to) {
  pack_transposed({space.rows, space.stride}, {space.result, block_queries}, head.width,
                  block.queries);
  for (int64_t query = 0; query < block.queries; ++query) {
    float* out = from_row(to, block.first_query + query).data;
    const float* row = space.rows + query * space.stride;
    each_vector(head.width, [=](int64_t at, int count) { store(out + at, load(row + at), count); });
  }
}

/// Loads what the backward needs of the forward, and the output's gradient.
void start_gradient(const AttentionHead& head, const Workspace& space, const Block& block,
                    ConstRows of_output) {
  const ConstRows output =
      from_row(ConstRows{head.output.data, head.output.stride}, block.first_query);
  pack({space.rows, space.stride}, from_row(of_output, block.first_query), block.queries,
       head.width);
  pack_transposed({space.of_output, block_queries}, {space.rows, space.stride}, block.queries,
                  head.width);
  pack_transposed({space.result, block_queries}, output, block.queries, head.width);
  each_vector(block.queries, [&](int64_t lane, int count) {
    Floats total{};
    for (int64_t at = lane; at < head.width * block_queries; at += block_queries) {
      total += load(space.result + at) * load(space.of_output + at);
    }
    store(space.total + lane, total);
    // An infinite shift gives the lanes beyond the last query no probability.
    store(space.shift + lane,
          first_lanes(load(head.statistics + block.first_query + lane, count), count, infinity));
  });
}

void clear_result(const AttentionHead& head, const Workspace& space, const Block& block) {
  for (int64_t lane = 0; lane < block.queries; lane += lanes) {
    for (int64_t row = 0; row < head.width; ++row)
      store(space.result + row * block_queries + lane, Floats{});
  }
}

}  // namespace

int64_t attention_scratch_floats(const AttentionHead& head) {
  return (5 * round_up(head.width, lanes) + 2 * block_keys + 2) * block_queries +
         2 * bias_floats(head);
}

void attention(const AttentionHead& head, float* scratch) {
  const Workspace space = prepare(head, scratch);
  for (int64_t first = 0; first < head.queries; first += block_queries) {
    Block block = start_queries(head, space, first);
    clear_result(head, space, block);
    for (int64_t lane = 0; lane < block.queries; lane += lanes)
      store(space.shift + lane, broadcast(-__FLT_MAX__));
    while (next_keys(head, block)) {
      compute_scores(head, space, block);
      for (int64_t lane = block.first_lane; lane < block.queries; lane += lanes)
        advance_softmax(head, space, block, lane);
      sum_over_keys(head, block, space.result, head.value, space.scores);
    }
    each_vector(block.queries, [&](int64_t lane, int count) {
      const Floats total = load(space.total + lane);
      scale_result(head, space.result + lane, 1.0F / total);
      store(head.statistics + first + lane, load(space.shift + lane) + logarithm(total), count);
    });
    write_result(head, space, block, head.output);
  }
}

void attention_backward(const AttentionHead& head, const HeadGradients& gradients, float* scratch) {
  const Workspace space = prepare(head, scratch);
  for (int64_t first = 0; first < head.queries; first += block_queries) {
    Block block = start_queries(head, space, first);
    start_gradient(head, space, block, gradients.output);
    clear_result(head, space, block);
    while (next_keys(head, block)) {
      compute_scores(head, space, block);
      pair_up(head, block, space.of_scores, head.value, space.of_output);
      for (int64_t lane = block.first_lane; lane < block.queries; lane += lanes) {
        softmax_backward(head, space, block, lane);
        if (gradients.bias == nullptr) continue;
        each_key(block, lane, [=](int64_t at, int64_t lag) {
          store(space.of_bias + lag, load(space.of_bias + lag) + load(space.of_scores + at));
        });
      }
      sum_over_queries(head, block, gradients.value, space.scores, {space.rows, space.stride});
      sum_over_queries(head, block, gradients.key, space.of_scores,
                       {space.query_rows, space.stride});
      sum_over_keys(head, block, space.result, head.key, space.of_scores);
    }
    for (int64_t lane = 0; lane < block.queries; lane += lanes)
      scale_result(head, space.result + lane, broadcast(head.scale));
    write_result(head, space, block, gradients.query);
  }
  if (gradients.bias == nullptr) return;
  for (int64_t lag = 1 - head.queries; lag < head.keys; ++lag)
    gradients.bias[-lag] += space.of_bias[lag];
}

}  // namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET
