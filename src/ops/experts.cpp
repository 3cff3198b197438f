#include "ops/experts.hpp"

#include "device/operator_scope.hpp"
#include "ops/cpu/halves.hpp"
#include "ops/cpu/tuned.hpp"
#include "ops/cuda/kernel_table.hpp"
#include "ops/expect.hpp"

namespace actorpp::ops {
namespace {

bool has_cpu_kernel(const at::Tensor& x) {
  return x.is_cpu() && (x.scalar_type() == at::kFloat || cpu::halves::takes(x));
}

}  // namespace

at::Tensor grouped_matmul(const at::Tensor& a, const at::Tensor& b, const at::Tensor& ends,
                          const at::Tensor& addend) {
  expect_dimensions("the left factor", a, 2);
  expect("the right factor", b, {ends.numel(), a.size(1), b.size(-1)});
  expect_if_defined("the addend", addend, {a.size(0), b.size(2)});
  if (a.size(0) == 0) return a.new_empty({0, b.size(2)});
  const OperatorScope scope("grouped matmul", 2.0 * a.numel() * b.size(2), a, b, addend,
                            a.size(0) * b.size(2) * a.itemsize());
  if (has_cpu_kernel(a)) return cpu::grouped_matmul(a, b, ends, addend);
  return cuda::kernels_for(a).grouped_matmul(a, b, ends, addend);
}

void add_grouped_products(const at::Tensor& sums, const at::Tensor& a, const at::Tensor& b,
                          const at::Tensor& ends) {
  expect("the right factor", b, {a.size(0), b.size(-1)});
  expect("the sums", sums, {ends.numel(), a.size(1), b.size(1)});
  if (a.size(0) == 0) return;
  const OperatorScope scope("grouped matmul", 2.0 * a.numel() * b.size(1), a, b, sums, sums);
  if (has_cpu_kernel(a)) return cpu::add_grouped_products(sums, a, b, ends);
  cuda::kernels_for(a).add_grouped_products(sums, a, b, ends);
}

at::Tensor mix_rows(const at::Tensor& rows, const at::Tensor& slots, const at::Tensor& weights,
                    const at::Tensor& addend) {
  expect("the rows", rows, {slots.numel(), rows.size(-1)});
  expect_if_defined("the weights", weights, slots.sizes());
  expect_if_defined("the addend", addend, {slots.size(0), rows.size(1)});
  const OperatorScope scope("expert mixing", 0, rows, addend, rows.nbytes() / slots.size(1));
  if (has_cpu_kernel(rows)) return cpu::mix_rows(cpu::kernels(), rows, slots, weights, addend);
  return cuda::kernels_for(rows).mix_rows(rows, slots, weights, addend);
}

MixGradients mix_rows_backward(const at::Tensor& gradient, const at::Tensor& rows,
                               const at::Tensor& slots, const at::Tensor& weights) {
  expect("the gradient", gradient, {slots.size(0), gradient.size(-1)});
  expect("the weights", weights, slots.sizes());
  expect_if_defined("the rows", rows, {slots.numel(), gradient.size(1)});
  const OperatorScope scope("expert mixing", 0, gradient, rows, gradient.nbytes() * slots.size(1));
  if (has_cpu_kernel(gradient)) {
    return cpu::mix_rows_backward(cpu::kernels(), gradient, rows, slots, weights);
  }
  return cuda::kernels_for(gradient).mix_rows_backward(gradient, rows, slots, weights);
}

}  // namespace actorpp::ops
