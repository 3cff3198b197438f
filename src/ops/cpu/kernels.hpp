#pragma once

#include <cstdint>

#include "ops/activation.hpp"

// What simd/ offers: single-threaded loops over raw fp32 memory. That folder is compiled once for
// each instruction set, so this header holds no function bodies: the linker could keep a copy that
// the CPU cannot run.
namespace actorpp::ops::cpu {

struct Rows {
  float* data;
  int64_t stride;
};
struct ConstRows {
  const float* data;
  int64_t stride;
};
struct Matrix {
  const float* data;
  int64_t row_stride;
  int64_t column_stride;
};

/// out[rows, columns] = a[rows, depth] @ b[depth, columns] + addend
struct Product {
  Rows out;
  Matrix a;
  Matrix b;
  ConstRows addend;  // may be null, or have stride 0
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

struct NormRows {
  const float* x;
  const float* weight;
  float* statistics;  // [rows, 2]
  int64_t rows;
  int64_t width;
  bool centered;
};

struct DropoutMask {
  uint64_t key;
  float probability;
  float kept_factor;
};

/// One head of one sequence, which has queries and keys.
struct AttentionHead {
  ConstRows query;
  ConstRows key;
  ConstRows value;
  Rows output;
  float* statistics;
  const float* bias;  // at distance 0, or null
  int64_t queries;
  int64_t keys;
  int64_t width;
  bool causal;
  float scale;
  DropoutMask dropout;
  int64_t first_dropout_row;
  int64_t window;  // as in AttentionShape
};
/// `query` is overwritten; `key`, `value` and `bias` are added to.
struct HeadGradients {
  ConstRows output;
  Rows query;
  Rows key;
  Rows value;
  float* bias;  // at distance 0, or null
};

/// One key head of one sequence, with its value heads. Each matrix has a row for each token.
struct DeltaHeads {
  Rows query;
  Rows key;
  Rows value;  // these three have the value heads side by side
  Rows log_decay;
  Rows beta;
};
struct DeltaShape {
  int64_t tokens;
  int64_t key_width;
  int64_t value_width;
  int64_t value_heads;
};

/// Channels of one sequence, and their weights as [taps, channels].
struct Convolution {
  ConstRows x;
  ConstRows weight;
  int64_t tokens;
  int64_t channels;
  int64_t taps;
};

struct AdamFactors {
  float gradient_scale;
  float decay;
  float one_less_beta1;
  float beta2;
  float one_less_beta2;
  float root_correction;  // of the square average's bias
  float epsilon;
  float step_size;
};
struct SgdFactors {
  float gradient_scale;
  float weight_decay;
  float momentum;
  float lr;
};

enum class HalfFormat : uint8_t { Bf16, Fp16 };

/// Scratch memory is aligned to 64 bytes. `begin` and `end` count rows unless a comment says not.
struct Kernels {
  int lanes;  // floats in a vector

  int64_t multiply_scratch_floats;
  void (*multiply)(const Product&, float* scratch);
  /// For very few rows, where both operands are contiguous along the depth.
  void (*dot_products)(const Product&);

  int64_t (*attention_scratch_floats)(const AttentionHead&);
  void (*attention)(const AttentionHead&, float* scratch);
  void (*attention_backward)(const AttentionHead&, const HeadGradients&, float* scratch);

  int64_t (*delta_scratch_floats)(const DeltaShape&);
  /// `states` is null, or [value heads, key width, value width] to start from and to leave.
  void (*gated_delta)(const DeltaShape&, const DeltaHeads&, Rows output, float* states,
                      float* scratch);
  void (*gated_delta_backward)(const DeltaShape&, const DeltaHeads&, ConstRows of_output,
                               const DeltaHeads& gradients, float* scratch);
  void (*convolve)(const Convolution&, Rows output);
  /// It adds to `of_weight`.
  void (*convolve_backward)(const Convolution&, ConstRows of_output, Rows of_x, Rows of_weight);
  /// out = weight * x + addend, which may be null or `out`.
  void (*scale_and_add)(float* out, const float* x, float weight, const float* addend,
                        int64_t count);
  float (*dot)(const float* x, const float* y, int64_t count);

  void (*norm)(const NormRows&, const float* bias, float epsilon, float* out, int64_t begin,
               int64_t end);
  void (*norm_input_gradient)(const NormRows&, const float* gradient, const float* addend,
                              float* out, int64_t begin, int64_t end);
  /// For the columns from `begin` to `end`.
  void (*norm_parameter_gradients)(const NormRows&, const float* gradient, float* of_weight,
                                   float* of_bias, int64_t begin, int64_t end);
  /// One token's heads. `direction` is 1 or -1.
  void (*rotate)(Rows heads, int64_t head_count, int64_t half_width, const float* cos,
                 const float* sin, float direction);
  /// One row. `up` multiplies the result, unless it is null.
  void (*activate)(Activation, const float* x, const float* up, float* out, int64_t count);
  void (*activate_backward)(Activation, const float* gradient, const float* x, const float* up,
                            float* of_x, float* of_up, int64_t count);
  /// One row; returns its loss.
  double (*cross_entropy)(float* logits, int64_t count, int64_t target, float scale);
  double (*log_sum_exp)(const float* logits, int64_t count);
  void (*exponentiate)(float* logits, int64_t count, double shift, double scale);

  /// These three make the start of one row of random_bits.hpp.
  void (*fill_normal)(float* out, int64_t count, uint64_t key, int64_t row, float deviation);
  void (*fill_uniform)(float* out, int64_t count, uint64_t key, int64_t row, float bound);
  void (*dropout)(const float* x, float* out, int64_t count, const DropoutMask&, int64_t row);

  void (*adamw)(float* weight, float* gradient, float* average, float* square_average,
                int64_t count, AdamFactors);
  void (*sgd)(float* weight, float* gradient, float* velocity, int64_t count, SgdFactors);
  double (*sum_of_squares)(const float* x, int64_t count);

  /// From a 16-bit format, and to its nearest number.
  void (*widen)(HalfFormat, const uint16_t* from, float* to, int64_t count);
  void (*narrow)(HalfFormat, const float* from, uint16_t* to, int64_t count);
};

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

}  // namespace actorpp::ops::cpu
