// cuBLASLt. Within an ATen operator a product is only a launch, as the operator's rule computes it.
// The program's own calls are checked by the rules in cublasLtMatmul's documentation, and computed.

#include <cublasLt.h>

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
  return type == CUDA_R_32F ? 4 : type == CUDA_R_16BF ? 2 : 1;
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
  if (current_operator() != nullptr) {
    note_launch(stream);
    return CUBLAS_STATUS_SUCCESS;
  }
  const float c_factor = *static_cast<const float*>(beta);
  if (*static_cast<const float*>(alpha) != 1 || (c_factor != 0 && c_factor != 1)) {
    fail("cublasLtMatmul is emulated only for an alpha of 1, and a beta of 0 or 1");
  }
  Attributes& set = *reinterpret_cast<Attributes*>(description);
  Product product{operand_at(a, of_a, set[CUBLASLT_MATMUL_DESC_TRANSA]),
                  operand_at(b, of_b, set[CUBLASLT_MATMUL_DESC_TRANSB]),
                  c_factor == 1 ? operand_at(c, of_c) : Operand{},
                  operand_at(d, of_d),
                  vector_at(set[CUBLASLT_MATMUL_DESC_A_SCALE_POINTER], CUDA_R_32F, 1),
                  vector_at(set[CUBLASLT_MATMUL_DESC_B_SCALE_POINTER], CUDA_R_32F, 1)};
  if (set[CUBLASLT_MATMUL_DESC_EPILOGUE] == CUBLASLT_EPILOGUE_BIAS) {
    product.bias = vector_at(set[CUBLASLT_MATMUL_DESC_BIAS_POINTER],
                             set[CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE], product.d.rows);
  }
  check_fp8(product);
  enqueue(stream, work_for(product));
  return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"

STUB(cublasLtMatrixLayoutSetAttribute)
STUB(cublasLtMatmulPreferenceCreate)
STUB(cublasLtMatmulPreferenceDestroy)
STUB(cublasLtMatmulPreferenceSetAttribute)
