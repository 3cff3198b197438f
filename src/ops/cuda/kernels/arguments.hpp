#pragma once

#include "ops/activation.hpp"

// Each kernel takes one of these structs. NVRTC and the host's compiler both read this file, so it
// has no standard header. A struct's matrices come first, where the emulator looks for them.
namespace actorpp::ops::kernel {

using Index = long;

/// Rows of neighbouring elements, at any address. An operand that is left out has no data.
struct Matrix {
  void* data = nullptr;
  Index rows = 0;
  Index columns = 0;
  Index stride = 0;  // in elements
  int element_bytes = 0;
  bool written = false;
};

/// A thread loads and stores this many elements at a time.
inline constexpr int packet = 8;
inline constexpr int fp32_packet = 4;  // in the optimizer, where 4 fill a 16-byte access

/// A block for each row.
struct NormForward {
  static constexpr const char* name = "NormForward";
  static constexpr int max_threads = 128;
  Matrix input, residual, sum, weight, bias, output, statistics;
  bool centers;
  float epsilon;
};

/// A thread keeps one packet of columns. Blocks divide the columns along x and the rows along y,
/// and each y writes one row of the partial sums.
struct NormBackward {
  static constexpr const char* name = "NormBackward";
  static constexpr int max_threads = 512;
  Matrix gradient, input, weight, statistics, addend, of_input, of_weight, of_bias;
};

/// A block for each `columns` columns, so that their sums have a fixed order.
struct AddRows {
  static constexpr const char* name = "AddRows";
  static constexpr int max_threads = 512;
  static constexpr int columns = 4 * packet;
  Matrix rows, sum;
};

/// Copies heads of queries, keys and values. If there are angles, it rotates the first two.
struct Rotate {
  static constexpr const char* name = "Rotate";
  static constexpr int max_threads = 256;
  Matrix from[3], to[3], cos, sin;
  int width;
  bool inverse;
};

/// The forward, or with a `gradient` the backward.
struct Activate {
  static constexpr const char* name = "Activate";
  static constexpr int max_threads = 256;
  Matrix input, gradient, output;
  Activation function;
  bool gated;
};

/// An element is kept if its top `fraction_bits` random bits reach `least_kept`.
struct DropoutRule {
  unsigned least_kept;
  float kept_scale;
};

struct DropElements {
  static constexpr const char* name = "DropElements";
  static constexpr int max_threads = 256;
  Matrix input, row_keys, output;
  DropoutRule rule;
};

/// A block for each row. It finds the row's log-sum-exp unless `shifts` has it, and writes that to
/// `results`, less the target's logit. If `logits` is written, it becomes the gradient.
struct Softmax {
  static constexpr const char* name = "Softmax";
  static constexpr int max_threads = 1024;
  Matrix logits, targets, shifts, results;
  float scale;
};

/// One number from each block, over a flat input: its largest magnitude in fp32, or else its sum of
/// squares in fp64.
struct Reduce {
  static constexpr const char* name = "Reduce";
  static constexpr int max_threads = 512;
  Matrix input, partials;
  bool maximum;
};

/// A thread for each square of `packet` x `packet` elements. The results may be padded.
struct CastToFp8 {
  static constexpr const char* name = "CastToFp8";
  static constexpr int max_threads = 256;
  Matrix input, maxima, scale, values, transposed, observed;
  bool e5m2;
};

/// A block for each tile of `side` x `side` elements, with the tiles' rows along x. A whole tile
/// shares a scale if `squares`, and otherwise each of its rows does, in either result. The scales
/// of single rows lie transposed.
struct CastBlocksToFp8 {
  static constexpr const char* name = "CastBlocksToFp8";
  static constexpr int max_threads = 256;
  static constexpr int side = 128;
  Matrix input, values, scales, transposed, transposed_scales;
  bool squares;
  bool e5m2;
};

struct AdamW {
  static constexpr const char* name = "AdamW";
  static constexpr int max_threads = 256;
  Matrix weight, gradient, average, square_average, rounded;
  float gradient_scale, decay_factor, beta2, one_minus_beta1, one_minus_beta2;
  float bias_correction2_sqrt, epsilon, step_size;
};

/// Blocks divide the sequences' tiles along x, the heads along y, and a head's width along z.
struct Attention {
  static constexpr int max_threads = 128;
  static constexpr int tile = 64;
  Matrix sequences;  // a row is an ops::Sequence
  Matrix query, key, value, bias, output, statistics;
  Matrix of_output, deltas, of_query, of_key, of_value, of_bias;
  int tiles;  // of the longest sequence
  int width;
  int group;  // query heads for each key head
  bool causal;
  int window;  // as in AttentionShape
  float scale;
  DropoutRule dropout;
};
struct AttentionForward : Attention {
  static constexpr const char* name = "AttentionForward";
};
/// It also writes the `deltas`, so it runs first.
struct AttentionQueryBackward : Attention {
  static constexpr const char* name = "AttentionQueryBackward";
};
struct AttentionKeyBackward : Attention {
  static constexpr const char* name = "AttentionKeyBackward";
};

/// A block for each tile of the result: x counts the groups' tiles of rows, and may go beyond them.
struct GroupedProduct {
  static constexpr const char* name = "GroupedProduct";
  static constexpr int max_threads = Attention::max_threads;
  Matrix a, b, ends, addend, output;  // b has the groups' matrices one below the other
  bool b_transposed;
};
/// A block for each tile of one group's sum. The groups go along z.
struct GroupedOuterProduct {
  static constexpr const char* name = "GroupedOuterProduct";
  static constexpr int max_threads = Attention::max_threads;
  Matrix a, b, ends, sums;
};

/// A thread for each packet of a token.
struct MixRows {
  static constexpr const char* name = "MixRows";
  static constexpr int max_threads = 256;
  Matrix rows, slots, weights, addend, output;
};
/// A block for each token.
struct MixRowsBackward {
  static constexpr const char* name = "MixRowsBackward";
  static constexpr int max_threads = 128;
  Matrix gradient, rows, slots, weights, of_rows, of_weights;
};

/// A thread for each packet of the output.
struct DequantizeNf4 {
  static constexpr const char* name = "DequantizeNf4";
  static constexpr int max_threads = 256;
  Matrix codes, maxima, output;
  Index first;
  int group_bits;
  float levels[16];
};

}  // namespace actorpp::ops::kernel
