#pragma once

#include "ops/cpu/kernels.hpp"
#include "ops/ops.hpp"

// ops.hpp for bf16 on the CPU. Each operation widens its operands, runs in fp32, and rounds its
// result once, which is what a GPU's kernels do in registers.
namespace actorpp::ops::cpu::bf16 {

inline bool takes(const at::Tensor& x) { return x.scalar_type() == at::kBFloat16 && x.is_cpu(); }

/// In fp32. Any other tensor than a bf16 one comes back as it is.
at::Tensor widened(const Kernels& kernels, const at::Tensor& x);
void round_into(const Kernels& kernels, const at::Tensor& out, const at::Tensor& x);

void matmul_into(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                 const at::Tensor& addend);
Normalized norm(NormKind kind, const at::Tensor& x, const at::Tensor& weight,
                const at::Tensor& bias, double epsilon);
NormGradients norm_backward(NormKind kind, const at::Tensor& gradient, const at::Tensor& x,
                            const at::Tensor& weight, const at::Tensor& statistics,
                            const at::Tensor& addend);
void rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, bool inverse);
at::Tensor activate(Activation function, bool gated, const at::Tensor& x);
at::Tensor activate_backward(Activation function, bool gated, const at::Tensor& gradient,
                             const at::Tensor& x);
at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets, double scale);
at::Tensor dropout(const at::Tensor& x, std::span<const int64_t> lengths, const Dropout& dropout);
Attended attention(const AttentionOperands& operands, const AttentionShape& shape);
void attention_backward(const at::Tensor& gradient, const AttentionOperands& operands,
                        const Attended& attended, const AttentionShape& shape,
                        const AttentionOperands& gradients);

at::Tensor empty(at::IntArrayRef sizes);

}  // namespace actorpp::ops::cpu::bf16
