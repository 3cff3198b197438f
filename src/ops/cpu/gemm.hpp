#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

// Whose matrix product runs on the CPU: ours, or that of LibTorch's BLAS and oneDNN. They add in
// different orders, so all ranks of a run, and its later starts, must be given the same choice.
namespace actorpp::ops::cpu {

enum class GemmKind : uint8_t {
  Fp32,          // and of fp16 factors, which are always widened
  Bf16,          // the result is bf16 too
  Bf16IntoFp32,  // a weight's gradient
};

/// Ours widens bf16 factors and multiplies them as GemmKind::Fp32. LibTorch's uses AMX or AVX-512
/// BF16 where the CPU has them.
enum class GemmProvider : uint8_t { Own, LibTorch };

/// For the whole process. Until then it is GemmProvider::Own.
void use_gemm(GemmKind kind, GemmProvider gemm);

/// Whether this LibTorch has a product of that kind.
bool libtorch_has(GemmKind kind);

/// Times both on the products of a linear layer, on one thread. Ours wins a near tie.
GemmProvider faster_gemm(GemmKind kind);

/// ops::matmul_into for factors on the CPU, whose shapes have been checked.
void gemm_into(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
               const at::Tensor& addend);

}  // namespace actorpp::ops::cpu
