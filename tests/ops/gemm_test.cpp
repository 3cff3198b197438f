// Both choices of each matrix product, whichever is faster on this CPU.
#include "ops/cpu/gemm.hpp"

#include <c10/util/ScopeExit.h>

#include "tests/ops/support.hpp"

namespace actorpp::ops::testing {
namespace {

using cpu::GemmKind;
using cpu::GemmProvider;

/// A view with slack after each row or each column.
at::Tensor factor(int64_t rows, int64_t columns, bool transposed, at::ScalarType type) {
  if (transposed) return factor(columns, rows, false, type).t();
  return normal({rows, columns + 3}, rows + 2 * columns).to(type).narrow(1, 1, columns);
}

/// Calls test(a, b) under each choice, for each form and for sizes that BLAS treats apart.
template <class Test>
void on_both_gemms(GemmKind kind, const Test& test) {
  const auto restore = c10::make_scope_exit([kind] { cpu::use_gemm(kind, GemmProvider::Own); });
  const at::ScalarType type = kind == GemmKind::Fp32 ? at::kFloat : at::kBFloat16;
  const int64_t sizes[][3] = {{0, 5, 3},  {6, 5, 0},  {1, 40, 37},
                              {33, 1, 9}, {7, 33, 1}, {70, 45, 131}};
  for (const GemmProvider gemm : {GemmProvider::Own, GemmProvider::LibTorch}) {
    if (gemm == GemmProvider::LibTorch && !cpu::libtorch_has(kind)) continue;
    cpu::use_gemm(kind, gemm);
    for (const auto& size : sizes) {
      for (int form = 0; form < 4; ++form) {
        INFO(size[0], " x ", size[1], " x ", size[2], ", form ", form, ", choice ",
             static_cast<int>(gemm));
        test(factor(size[0], size[2], (form & 1) != 0, type),
             factor(size[2], size[1], (form & 2) != 0, type));
      }
    }
  }
}

void check_with_each_addend(const at::Tensor& a, const at::Tensor& b, double bound) {
  const at::Tensor product = wide(a).mm(wide(b));
  CHECK(error(matmul(a, b), product) < bound);
  const at::Tensor bias = normal({b.size(1)}, 3).to(a.scalar_type());
  CHECK(error(matmul(a, b, bias), product.add(bias)) < bound);
  const at::Tensor sum = factor(a.size(0), b.size(1), false, a.scalar_type());
  const at::Tensor expected = product.add(sum);
  matmul_into(sum, a, b, sum);
  CHECK(error(sum, expected) < bound);
}

TEST_CASE("either fp32 product matches") {
  on_both_gemms(GemmKind::Fp32, [](const at::Tensor& a, const at::Tensor& b) {
    check_with_each_addend(a, b, 3e-6);
  });
}

TEST_CASE("either bf16 product is within one rounding") {
  on_both_gemms(GemmKind::Bf16, [](const at::Tensor& a, const at::Tensor& b) {
    check_with_each_addend(a, b, 0x1p-8);
  });
}

TEST_CASE("either bf16 product adds to a part of an fp32 gradient, and rounds nothing") {
  on_both_gemms(GemmKind::Bf16IntoFp32, [](const at::Tensor& a, const at::Tensor& b) {
    const at::Tensor whole = normal({a.size(0), b.size(1) + 2}, 3);
    const at::Tensor expected = wide(whole);
    expected.narrow(1, 1, b.size(1)).addmm_(wide(a), wide(b));
    const at::Tensor sum = whole.narrow(1, 1, b.size(1));
    matmul_into(sum, a, b, sum);
    CHECK(error(whole, expected) < 1e-6);
  });
}

TEST_CASE("an fp16 product is within one rounding, and adds to an fp32 gradient with none") {
  on_both_gemms(GemmKind::Fp32, [](const at::Tensor& left, const at::Tensor& right) {
    const at::Tensor a = left.to(at::kHalf);
    const at::Tensor b = right.to(at::kHalf);
    check_with_each_addend(a, b, 0x1p-11);
    const at::Tensor sum = normal({a.size(0), b.size(1)}, 3);
    const at::Tensor expected = wide(sum).addmm(wide(a), wide(b));
    matmul_into(sum, a, b, sum);
    CHECK(error(sum, expected) < 1e-6);
  });
}

TEST_CASE("the choice decides whose bits an fp32 product has, unless it is thin") {
  const auto restore =
      c10::make_scope_exit([] { cpu::use_gemm(GemmKind::Fp32, GemmProvider::Own); });
  const at::Tensor a = normal({64, 900}, 1);
  for (const int64_t columns : {8, 64}) {
    const at::Tensor b = normal({900, columns}, 2);
    const at::Tensor ours = at::empty({64, columns});
    cpu::matmul_into(cpu::kernels(), ours, a, b, {});
    cpu::use_gemm(GemmKind::Fp32, GemmProvider::Own);
    CHECK(matmul(a, b).equal(ours));
    cpu::use_gemm(GemmKind::Fp32, GemmProvider::LibTorch);
    CHECK(matmul(a, b).equal(columns == 8 ? ours : a.mm(b)));
  }
}

}  // namespace
}  // namespace actorpp::ops::testing
