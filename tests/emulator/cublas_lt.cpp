// cuBLASLt. Within an ATen operator a product is only a launch, as the operator's rule computes it.
// The program's own calls, and all with block scales, are checked by the rules in cublasLtMatmul's
// documentation, and computed. So LibTorch's checks of the scales' strides vouch for the layouts
// here.

#include <cublasLt.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>

#include "tests/emulator/emulator.hpp"

namespace emulator {

void (*multiply)(const Product& product) = nullptr;

namespace {

using Operand = Product::Operand;
using Attributes = std::map<cublasLtMatmulDescAttributes_t, uint64_t>;

size_t bytes_of(cudaDataType_t type) {
  return type == CUDA_R_32F ? 4 : type == CUDA_R_16BF || type == CUDA_R_16F ? 2 : 1;
}

Operand operand_at(const void* data, cublasLtMatrixLayout_t layout, uint64_t operation = 0) {
  Operand operand = *reinterpret_cast<Operand*>(layout);
  operand.data = const_cast<void*>(data);
  operand.transposed = operation == CUBLAS_OP_T;
  if (operand.stride < operand.rows || reinterpret_cast<uintptr_t>(data) % 16 != 0 ||
      operand.stride * bytes_of(operand.type) % 16 != 0) {
    fail("cublasLtMatmul has an operand whose columns overlap, or are not aligned to 16 bytes");
  }
  return operand;
}

Operand vector_at(uint64_t address, uint64_t type, int64_t length) {
  return {std::bit_cast<void*>(address), static_cast<cudaDataType_t>(type), length, 1, length};
}

void check_fp8(const Product& product) {
  if (bytes_of(product.a.type) != 1) return;
  if (capability() < 89 || !product.a.transposed || product.b.transposed ||
      (product.a.type == CUDA_R_8F_E5M2 && product.b.type == CUDA_R_8F_E5M2)) {
    fail("cublasLtMatmul in fp8 needs capability 8.9, the TN layout, and a factor in e4m3");
  }
}

/// The block that a scale mode names, or 0 for a single scale.
int64_t block_of([[maybe_unused]] Attributes& set, [[maybe_unused]] bool of_a) {
#if CUBLAS_VERSION >= 120900
  const uint64_t mode =
      set[of_a ? CUBLASLT_MATMUL_DESC_A_SCALE_MODE : CUBLASLT_MATMUL_DESC_B_SCALE_MODE];
  if (mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F) return 1;
  if (mode == CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F) return 128;
#endif
  return 0;
}

/// In the TN layout a factor's columns run along the sum.
Operand scales_at(uint64_t address, const Operand& factor, int64_t block) {
  if (block == 0) return vector_at(address, CUDA_R_32F, 1);
  if (address % 16 != 0 || (block == 1 && factor.columns % 8 != 0)) {
    fail(
        "cublasLtMatmul needs block scales that are aligned to 16 bytes, and 1 x 128 scales for a "
        "multiple of 8 rows");
  }
  void* data = std::bit_cast<void*>(address);
  const int64_t steps = (factor.rows + 127) / 128;
  if (block == 1) return {data, CUDA_R_32F, factor.columns, steps, factor.columns};
  return {data, CUDA_R_32F, steps, (factor.columns + 127) / 128, (steps + 3) / 4 * 4, true};
}

void check_blocks(const Product& product, bool fast_accumulation) {
  if (product.a_block + product.b_block == 0) return;
  if (capability() / 10 != 9 || fast_accumulation || bytes_of(product.a.type) != 1 ||
      std::min(product.a_block, product.b_block) != 1) {
    fail(
        "cublasLtMatmul with block scales needs capability 9.0, no fast accumulation, blocks in "
        "both fp8 factors, and 1 x 128 ones in either");
  }
}

Work work_for(Product product) {
  Work work{"cublasLtMatmul"};
  for (Operand* x : {&product.a, &product.b, &product.c, &product.d, &product.a_scale,
                     &product.b_scale, &product.bias}) {
    if (x->data == nullptr) continue;
    if (device_holding(x->data) != current_device()) fail(work.name + " has an operand elsewhere");
    const size_t bytes = bytes_of(x->type);
    work.accesses.push_back({x->data, x->rows * bytes, x == &product.d,
                             static_cast<size_t>(x->columns), x->stride * bytes});
    x->data = backing(x->data);
  }
  if (computes_values()) work.run = [product] { multiply(product); };
  return work;
}

}  // namespace
}  // namespace emulator

using namespace emulator;

extern "C" {

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  *handle = reinterpret_cast<cublasLtHandle_t>(new char);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* made, cublasComputeType_t,
                                        cudaDataType_t) {
  *made = reinterpret_cast<cublasLtMatmulDesc_t>(new Attributes);
  return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t product) {
  delete reinterpret_cast<Attributes*>(product);
  return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t product,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t bytes) {
  if (bytes > sizeof(uint64_t)) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&(*reinterpret_cast<Attributes*>(product))[name], value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* made, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t stride) {
  *made = reinterpret_cast<cublasLtMatrixLayout_t>(new Operand{
      nullptr, type, static_cast<int64_t>(rows), static_cast<int64_t>(columns), stride});
  return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  delete reinterpret_cast<Operand*>(layout);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* found) {
  *results = {};
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t description, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t of_a, const void* b,
                              cublasLtMatrixLayout_t of_b, const void* beta, const void* c,
                              cublasLtMatrixLayout_t of_c, void* d, cublasLtMatrixLayout_t of_d,
                              const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t stream) {
  count("launches");
  Attributes& set = *reinterpret_cast<Attributes*>(description);
  const int64_t a_block = block_of(set, /*of_a=*/true);
  const int64_t b_block = block_of(set, /*of_a=*/false);
  if (current_operator() != nullptr && a_block + b_block == 0) {
    note_launch(stream);
    return CUBLAS_STATUS_SUCCESS;
  }
  const float c_factor = *static_cast<const float*>(beta);
  if (*static_cast<const float*>(alpha) != 1 || (c_factor != 0 && c_factor != 1)) {
    fail("cublasLtMatmul is emulated only for an alpha of 1, and a beta of 0 or 1");
  }
  Product product{operand_at(a, of_a, set[CUBLASLT_MATMUL_DESC_TRANSA]),
                  operand_at(b, of_b, set[CUBLASLT_MATMUL_DESC_TRANSB]),
                  c_factor == 1 ? operand_at(c, of_c) : Operand{}, operand_at(d, of_d)};
  product.a_block = a_block;
  product.b_block = b_block;
  product.a_scale = scales_at(set[CUBLASLT_MATMUL_DESC_A_SCALE_POINTER], product.a, a_block);
  product.b_scale = scales_at(set[CUBLASLT_MATMUL_DESC_B_SCALE_POINTER], product.b, b_block);
  if (set[CUBLASLT_MATMUL_DESC_EPILOGUE] == CUBLASLT_EPILOGUE_BIAS) {
    product.bias = vector_at(set[CUBLASLT_MATMUL_DESC_BIAS_POINTER],
                             set[CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE], product.d.rows);
  }
  check_fp8(product);
  check_blocks(product, set[CUBLASLT_MATMUL_DESC_FAST_ACCUM] != 0);
  enqueue(stream, work_for(product));
  return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"

STUB(cublasLtMatrixLayoutSetAttribute)
STUB(cublasLtMatmulPreferenceCreate)
STUB(cublasLtMatmulPreferenceDestroy)
STUB(cublasLtMatmulPreferenceSetAttribute)
