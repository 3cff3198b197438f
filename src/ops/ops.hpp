#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>
#include <vector>

#include "ops/activation.hpp"

// Fused operations as forward and backward pairs, outside autograd. Each has a reference in ATen
// for any device, and kernels of our own for the CPU and for GPUs. Sequences are packed end to end
// with no padding: a row is a token. Any size may be zero. A result depends on neither the
// operands' addresses nor earlier calls.
//
// Activations and weights have one type: fp32, bf16 or fp16. Statistics, angles, sums and the
// gradients of weights are always fp32. What overflows its type is infinite, and never saturates.
namespace actorpp::ops {

/// Rounds fp32 `x` into bf16 or fp16 `out`, which has its shape.
void round_into(const at::Tensor& out, const at::Tensor& x);

/// out = a @ b + addend. `a` and `b` are 2-d with one stride of 1, so they may be transposed views;
/// `out` has contiguous rows. `addend` is undefined, a row to broadcast, or shaped like `out`, and
/// may be `out` itself. With 16-bit factors `out` may be fp32, if it is its own addend.
void matmul_into(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                 const at::Tensor& addend = {});
at::Tensor matmul(const at::Tensor& a, const at::Tensor& b, const at::Tensor& addend = {});

enum class NormKind { RootMeanSquare, Layer };
struct Normalized {
  at::Tensor output;
  at::Tensor statistics;  // for the backward
  at::Tensor sum;         // what add_norm has normalized
};
/// The weights' gradients may be several rows of partial sums, for `add_rows`.
struct NormGradients {
  at::Tensor input;
  at::Tensor weight;
  at::Tensor bias;  // only for NormKind::Layer
};
Normalized norm(NormKind kind, const at::Tensor& x, const at::Tensor& weight,
                const at::Tensor& bias, double epsilon);
/// The norm of x + residual.
Normalized add_norm(NormKind kind, const at::Tensor& x, const at::Tensor& residual,
                    const at::Tensor& weight, const at::Tensor& bias, double epsilon);
/// `addend`, if defined, is added to the input's gradient: it is the residual's.
NormGradients norm_backward(NormKind kind, const at::Tensor& gradient, const at::Tensor& x,
                            const at::Tensor& weight, const at::Tensor& statistics,
                            const at::Tensor& addend);

/// Adds all of `rows`, which may be a single vector, to the contiguous vector `sum`.
void add_rows(const at::Tensor& sum, const at::Tensor& rows);

/// Rotates the halves of each head in place. x: [tokens, heads, width], any strides but the last;
/// cos, sin: [tokens, width / 2]. The inverse is the backward.
void rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, bool inverse);

/// f(x), or if `gated`, f(left half) * right half of each row.
at::Tensor activate(Activation function, bool gated, const at::Tensor& x);
at::Tensor activate_backward(Activation function, bool gated, const at::Tensor& gradient,
                             const at::Tensor& x);

/// The summed loss, a float64 scalar. Overwrites logits [tokens, vocabulary] with `scale` times
/// its gradient. targets: [tokens] int64, all scored.
at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets, double scale);

/// Random numbers are a function of a key and an element's index, never of a generator's state.
uint64_t random_key(std::initializer_list<uint64_t> parts);
uint64_t random_key(uint64_t seed, std::string_view name);
/// The key whose numbers start at that row and column of `key`'s, for a part of a tensor.
uint64_t key_from(uint64_t key, int64_t row, int64_t column);
void fill_normal(const at::Tensor& out, uint64_t key, double deviation);
void fill_uniform(const at::Tensor& out, uint64_t key, double bound);

/// A sequence's mask depends only on its key and on the element's place within the sequence.
struct Dropout {
  double probability = 0;
  std::vector<uint64_t> keys;  // by sequence
};
/// x: [tokens, width]. It is its own backward. At probability 0 the result is `x` itself.
at::Tensor dropout(const at::Tensor& x, std::span<const int64_t> lengths, const Dropout& dropout);

struct AttentionShape {
  std::vector<int64_t> query_lengths;  // by sequence
  std::vector<int64_t> key_lengths;
  bool causal = false;
  double scale = 1;
  Dropout dropout;  // on the probabilities: a row for each head and query, a column for each key
  /// By sequence: the mask's rows for one head, where the queries are a part of them. Else empty.
  std::vector<int64_t> whole_query_lengths;
  int64_t window = 0;  // if causal: a query sees this many keys, its own included; 0 is all
};
/// A sequence's queries are its last positions: query i stands at key_length - query_length + i.
struct AttentionOperands {
  at::Tensor query;  // [query tokens, heads, width], any strides but the last
  at::Tensor key;    // [key tokens, key heads, width]; key heads divide heads
  at::Tensor value;
  at::Tensor bias;  // undefined, or [heads, 2 * reach - 1] at key - query position + reach - 1
};
struct Attended {
  at::Tensor output;      // [query tokens, heads * width]
  at::Tensor statistics;  // [heads, query tokens]: the log of each softmax's denominator
};
Attended attention(const AttentionOperands& operands, const AttentionShape& shape);
/// Overwrites `gradients`, which are shaped like the operands and may be views of a fused buffer.
/// The bias's gradient is computed only if `gradients.bias` is defined. `attended` may be the
/// result over more keys than these, and the gradients are then these keys' partial sums.
void attention_backward(const at::Tensor& gradient, const AttentionOperands& operands,
                        const Attended& attended, const AttentionShape& shape,
                        const AttentionOperands& gradients);

/// For queries and keys that were both rotated by these angles: the gradients before the rotation.
void rotary_attention_backward(const at::Tensor& gradient, const AttentionOperands& operands,
                               const Attended& attended, const AttentionShape& shape,
                               const AttentionOperands& gradients, const at::Tensor& cos,
                               const at::Tensor& sin);

/// The optimizers compute what torch.optim does from `gradient_scale` times the gradient, on flat
/// tensors, and leave the gradient zeroed.
struct UpdateRule {
  double lr = 0;
  double weight_decay = 0;
  double gradient_scale = 1;
};
struct AdamRule {
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  int64_t update = 1;  // counts from 1
};
/// It also rounds the new weights into bf16 or fp16 `rounded`, if that is defined.
void adamw(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& average,
           const at::Tensor& square_average, const UpdateRule& rule, const AdamRule& adam,
           const at::Tensor& rounded = {});
/// `velocity` starts at zero, and is undefined when `momentum` is 0.
void sgd(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& velocity,
         const UpdateRule& rule, double momentum);

/// A float64 scalar.
at::Tensor sum_of_squares(const at::Tensor& flat);

}  // namespace actorpp::ops
