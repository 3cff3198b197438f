// What ATen's products cannot do in one pass: add a matrix other than the result, and add a product
// in fp8 to anything. cuBLAS is column-major, so it computes out.T = b.T @ a.T.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <cublasLt.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>

#include "device/cuda/gpu.hpp"

namespace actorpp::cuda {
namespace {

constexpr size_t most_workspace_bytes = size_t{32} << 20;  // what NVIDIA advises for Hopper
constexpr uint32_t gemm_alignment = 16;

void check_cublas(cublasStatus_t status) {
  TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS, "cuBLASLt failed: ", cublasLtGetStatusName(status));
}

template <class Object>
using Owned = std::unique_ptr<Object, cublasStatus_t (*)(Object*)>;

template <class Object>
Owned<Object> create(cublasStatus_t (*destroy)(Object*), const auto& make, auto... arguments) {
  Object* made = nullptr;
  check_cublas(make(&made, arguments...));
  return {made, destroy};
}

/// Of the current device. Threads may share it.
cublasLtHandle_t cublas_handle() {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& handle = handles[c10::cuda::current_device()];
  if (handle == nullptr) check_cublas(cublasLtCreate(&handle));
  return handle;
}

cudaDataType_t cuda_type(const at::Tensor& x) {
  switch (x.scalar_type()) {
    case at::kFloat8_e4m3fn:
      return CUDA_R_8F_E4M3;
    case at::kFloat8_e5m2:
      return CUDA_R_8F_E5M2;
    case at::kBFloat16:
      return CUDA_R_16BF;
    case at::kHalf:
      return CUDA_R_16F;
    default:
      return CUDA_R_32F;
  }
}

/// x or its transpose, whichever has contiguous rows.
at::Tensor by_rows(const at::Tensor& x) { return x.stride(1) == 1 ? x : x.t(); }

bool is_gemm_operand(const at::Tensor& x) {
  if (!x.defined()) return true;
  if (reinterpret_cast<uintptr_t>(x.const_data_ptr()) % gemm_alignment != 0) return false;
  if (x.dim() == 1) return x.stride(0) == 1;
  const at::Tensor rows = by_rows(x);
  return rows.stride(1) == 1 && rows.stride(0) >= rows.size(1) &&
         rows.stride(0) * x.itemsize() % gemm_alignment == 0;
}

Owned<cublasLtMatrixLayoutOpaque_t> layout_of(const at::Tensor& x) {
  const at::Tensor rows = by_rows(x);
  return create(cublasLtMatrixLayoutDestroy, cublasLtMatrixLayoutCreate, cuda_type(x), rows.size(1),
                rows.size(0), rows.stride(0));
}

Owned<cublasLtMatmulDescOpaque_t> describe(const Gemm& gemm, bool has_bias) {
  auto product =
      create(cublasLtMatmulDescDestroy, cublasLtMatmulDescCreate, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  const auto set = [&](cublasLtMatmulDescAttributes_t name, auto value) {
    check_cublas(cublasLtMatmulDescSetAttribute(product.get(), name,
                                                static_cast<const void*>(&value), sizeof value));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, gemm.b.stride(1) == 1 ? CUBLAS_OP_N : CUBLAS_OP_T);
  set(CUBLASLT_MATMUL_DESC_TRANSB, gemm.a.stride(1) == 1 ? CUBLAS_OP_N : CUBLAS_OP_T);
  if (has_bias) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.addend.const_data_ptr());
    set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, cuda_type(gemm.addend));
  }
  if (gemm.a_scale.defined()) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, gemm.b_scale.const_data_ptr());
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, gemm.a_scale.const_data_ptr());
    set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(gemm.fast_accumulation));
  }
  if (gemm.a_block_rows > 0) {
#if CUBLAS_VERSION >= 120900
    const auto mode = [](int64_t block_rows) -> int32_t {
      return block_rows == 1 ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F
                             : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
    };
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, mode(gemm.b_block_rows));
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, mode(gemm.a_block_rows));
#else
    TORCH_CHECK(false, "block scales need cuBLAS 12.9");
#endif
  }
  return product;
}

Owned<cublasLtMatmulPreferenceOpaque_t> gemm_preference() {
  auto preference = create(cublasLtMatmulPreferenceDestroy, cublasLtMatmulPreferenceCreate);
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
    check_cublas(
        cublasLtMatmulPreferenceSetAttribute(preference.get(), name, &value, sizeof value));
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, most_workspace_bytes);
  for (const auto name :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set(name, gemm_alignment);
  }
  return preference;
}

}  // namespace

bool cublas_has_block_scales(int capability) {
  return capability / 10 == 9 && std::min<size_t>(CUBLAS_VERSION, cublasLtGetVersion()) >= 120900;
}

bool multiply_with_cublas(const Gemm& gemm) {
  const bool has_bias = gemm.addend.defined() && gemm.addend.dim() == 1;
  const bool adds_matrix = gemm.addend.defined() && !has_bias;
  const at::Tensor& c = adds_matrix ? gemm.addend : gemm.out;
  if (!is_gemm_operand(gemm.out) || !is_gemm_operand(gemm.a) || !is_gemm_operand(gemm.b) ||
      !is_gemm_operand(gemm.addend) || gemm.out.stride(1) != 1 || c.stride(1) != 1 ||
      c.sizes() != gemm.out.sizes() || c.scalar_type() != gemm.out.scalar_type()) {
    return false;
  }
  const c10::cuda::CUDAGuard guard(gemm.out.device());
  static const auto* const preference = new auto(gemm_preference());
  const auto product = describe(gemm, has_bias);
  const auto of_a = layout_of(gemm.a);
  const auto of_b = layout_of(gemm.b);
  const auto of_c = layout_of(c);
  const auto of_out = layout_of(gemm.out);

  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(cublas_handle(), product.get(), of_b.get(), of_a.get(),
                                     of_c.get(), of_out.get(), preference->get(), 1, &best, &found);
  if (status != CUBLAS_STATUS_SUCCESS || found == 0) return false;

  const c10::DataPtr workspace =
      c10::cuda::CUDACachingAllocator::get()->allocate(best.workspaceSize);
  const float alpha = 1;
  const float beta = adds_matrix ? 1 : 0;
  check_cublas(cublasLtMatmul(cublas_handle(), product.get(), &alpha, gemm.b.const_data_ptr(),
                              of_b.get(), gemm.a.const_data_ptr(), of_a.get(), &beta,
                              c.const_data_ptr(), of_c.get(), gemm.out.data_ptr(), of_out.get(),
                              &best.algo, workspace.get(), best.workspaceSize,
                              c10::cuda::getCurrentCUDAStream()));
  return true;
}

}  // namespace actorpp::cuda
