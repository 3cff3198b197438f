#include "ops/cpu/gemm.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <ctime>
#include <future>
#include <limits>

#include "device/threads.hpp"
#include "ops/cpu/halves.hpp"
#include "ops/cpu/support.hpp"
#include "ops/cpu/tuned.hpp"
#include "ops/reference/reference.hpp"

namespace actorpp::ops::cpu {
namespace {

std::atomic<GemmProvider>& gemm_in_use(GemmKind kind) {
  static std::array<std::atomic<GemmProvider>, 3> by_kind{};
  return by_kind.at(static_cast<size_t>(kind));
}

GemmKind gemm_kind(const at::Tensor& out, const at::Tensor& a) {
  if (a.scalar_type() != at::kBFloat16) return GemmKind::Fp32;
  return out.scalar_type() == at::kBFloat16 ? GemmKind::Bf16 : GemmKind::Bf16IntoFp32;
}

bool has_unit_columns(const at::Tensor& x) {
  return !x.defined() || x.size(-1) <= 1 || x.stride(-1) == 1;
}

/// MKL's cblas_gemm_bf16bf16f32, which no ATen operator reaches on the CPU. It is null in a
/// LibTorch without MKL.
auto mkl_bf16_gemm() {
  using Signature = void(int layout, int transpose_a, int transpose_b, int rows, int columns,
                         int depth, float alpha, const void* a, int a_stride, const void* b,
                         int b_stride, float beta, float* out, int out_stride);
  static const auto function =
      reinterpret_cast<Signature*>(dlsym(RTLD_DEFAULT, "cblas_gemm_bf16bf16f32"));
  return function;
}

/// A matrix as row-major BLAS names it.
struct BlasMatrix {
  explicit BlasMatrix(const at::Tensor& x)
      : transposed(x.stride(1) != 1), stride(x.stride(transposed ? 1 : 0)) {
    constexpr int64_t most = std::numeric_limits<int>::max();
    valid = x.numel() > 0 && x.stride(transposed ? 0 : 1) == 1 &&
            stride >= x.size(transposed ? 0 : 1) &&
            std::max({stride, x.size(0), x.size(1)}) <= most;
  }
  int cblas_transpose() const { return transposed ? 112 : 111; }

  bool transposed;
  int64_t stride;
  bool valid = false;
};

void add_bf16_product(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b) {
  constexpr int cblas_row_major = 101;
  const BlasMatrix left(a);
  const BlasMatrix right(b);
  const auto narrow = [](int64_t size) { return static_cast<int>(size); };
  mkl_bf16_gemm()(cblas_row_major, left.cblas_transpose(), right.cblas_transpose(),
                  narrow(a.size(0)), narrow(b.size(1)), narrow(a.size(1)), 1, a.const_data_ptr(),
                  narrow(left.stride), b.const_data_ptr(), narrow(right.stride), 1, floats(sum),
                  narrow(sum.stride(0)));
}

bool suits_libtorch(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                    const at::Tensor& addend) {
  // The timing says nothing of thin products such as an adapter's, where ours is several times
  // as fast.
  constexpr int64_t least_side = 32;
  if (a.scalar_type() == at::kHalf) return false;
  const GemmKind kind = gemm_kind(out, a);
  if (kind == GemmKind::Fp32) return std::min({a.size(0), a.size(1), b.size(1)}) >= least_side;
  if (kind == GemmKind::Bf16) return !addend.defined() || addend.scalar_type() == at::kBFloat16;
  const BlasMatrix sum(out);
  return addend.is_same(out) && sum.valid && !sum.transposed && BlasMatrix(a).valid &&
         BlasMatrix(b).valid;
}

bool suits_kernels(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                   const at::Tensor& addend) {
  const auto is_float = [](const at::Tensor& x) {
    return !x.defined() || (x.is_cpu() && x.scalar_type() == at::kFloat);
  };
  const auto is_matrix = [](const at::Tensor& x) {
    return has_unit_columns(x) || x.stride(0) == 1;
  };
  return is_float(out) && is_float(a) && is_float(b) && is_float(addend) && has_unit_columns(out) &&
         has_unit_columns(addend) && is_matrix(a) && is_matrix(b);
}

void multiply_with(GemmProvider gemm, const at::Tensor& out, const at::Tensor& a,
                   const at::Tensor& b, const at::Tensor& addend) {
  if (gemm == GemmProvider::LibTorch && suits_libtorch(out, a, b, addend)) {
    if (gemm_kind(out, a) == GemmKind::Bf16IntoFp32) return add_bf16_product(out, a, b);
    return reference::matmul_into(out, a, b, addend);
  }
  if (!halves::takes(a)) {
    if (suits_kernels(out, a, b, addend)) return matmul_into(kernels(), out, a, b, addend);
    return reference::matmul_into(out, a, b, addend);
  }
  const auto wide = [](const at::Tensor& x) { return halves::widened(kernels(), x); };
  const at::Tensor exact = halves::takes(out) ? empty_floats(out.sizes()) : out;
  gemm_into(exact, wide(a), wide(b), wide(addend));
  if (halves::takes(out)) halves::round_into(kernels(), out, exact);
}

/// Unlike the wall clock, it stands still while other processes have the core.
double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

GemmProvider race_on_this_thread(GemmKind kind) {
  constexpr int64_t tokens = 256;
  constexpr int64_t inputs = 384;
  constexpr int64_t outputs = 768;
  constexpr int rounds = 9;
  // Ours gives the same bits for any thread count, and a margin keeps noise from deciding.
  constexpr double least_gain = 1.05;
  constexpr double hopeless = 3;

  const at::ScalarType type = kind == GemmKind::Fp32 ? at::kFloat : at::kBFloat16;
  const auto ones = [](at::IntArrayRef sizes) { return empty_floats(sizes).fill_(1); };
  const at::Tensor x = ones({tokens, inputs}).to(type);
  const at::Tensor y = ones({tokens, outputs}).to(type);
  const at::Tensor weight = ones({outputs, inputs}).to(type);
  const at::Tensor gradient = ones({outputs, inputs});
  const at::Tensor output = y.clone();
  const at::Tensor of_input = x.clone();
  const auto seconds = [&](GemmProvider gemm) {
    const double start = thread_seconds();
    if (kind != GemmKind::Bf16IntoFp32) {
      multiply_with(gemm, output, x, weight.t(), {});
      multiply_with(gemm, of_input, y, weight, {});
    }
    if (kind != GemmKind::Bf16) multiply_with(gemm, gradient, y.t(), x, gradient);
    return thread_seconds() - start;
  };

  double ours = INFINITY;
  double theirs = INFINITY;
  for (int round = 0; round < rounds; ++round) {
    ours = std::min(ours, seconds(GemmProvider::Own));
    theirs = std::min(theirs, seconds(GemmProvider::LibTorch));
    // The first round includes oneDNN's code generation.
    if (round > 0 && theirs > hopeless * ours) break;
  }
  return ours > least_gain * theirs ? GemmProvider::LibTorch : GemmProvider::Own;
}

}  // namespace

bool libtorch_has(GemmKind kind) {
  return kind != GemmKind::Bf16IntoFp32 || mkl_bf16_gemm() != nullptr;
}

void use_gemm(GemmKind kind, GemmProvider gemm) {
  TORCH_CHECK(gemm == GemmProvider::Own || libtorch_has(kind),
              "this LibTorch has no MKL, so it cannot add a product of bf16 factors in fp32");
  gemm_in_use(kind) = gemm;
}

GemmProvider faster_gemm(GemmKind kind) {
  if (!libtorch_has(kind)) return GemmProvider::Own;
  // A thread of its own leaves the caller's thread count alone.
  return std::async(std::launch::async,
                    [kind] {
                      use_threads_here(1);
                      return race_on_this_thread(kind);
                    })
      .get();
}

void gemm_into(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
               const at::Tensor& addend) {
  multiply_with(gemm_in_use(gemm_kind(out, a)), out, a, b, addend);
}

}  // namespace actorpp::ops::cpu
