#include <ATen/ops/_grouped_mm.h>

#include "ops/cuda/fused.hpp"
#include "ops/cuda/launch.hpp"

namespace actorpp::ops::cuda::fused {
namespace {

int64_t tiles_in(int64_t count) { return at::ceil_div<int64_t>(count, kernel::Attention::tile); }

// The tensor memory accelerator loads 16 bytes at a time.
bool suits_cutlass(const at::Tensor& x) {
  constexpr int64_t alignment = 16;
  const auto is_aligned = [&](int64_t elements) {
    return elements * x.element_size() % alignment == 0;
  };
  const bool dense = x.is_contiguous() || (x.dim() == 3 && x.mT().is_contiguous());
  return dense && is_aligned(x.size(-1)) && (x.dim() == 2 || is_aligned(x.size(1))) &&
         reinterpret_cast<uintptr_t>(x.const_data_ptr()) % alignment == 0;
}

bool suits_cutlass(const at::Tensor& a, const at::Tensor& b, const at::Tensor& ends) {
  constexpr int64_t most_groups = 1023;  // LibTorch prepares them in one block of threads
  return suits_cutlass(a) && suits_cutlass(b) && ends.numel() <= most_groups;
}

}  // namespace

at::Tensor grouped_matmul(const at::Tensor& given_a, const at::Tensor& given_b,
                          const at::Tensor& ends, const at::Tensor& given_addend) {
  const bool transposed = !given_b.is_contiguous();
  const at::Tensor a = as_matrix(given_a);
  const at::Tensor b = (transposed ? given_b.mT() : given_b).contiguous().flatten(0, 1);
  const at::Tensor addend = as_matrix(given_addend);
  expect_same_type(a, b, addend);
  at::Tensor out = a.new_empty({a.size(0), given_b.size(2)});
  launch(a,
         {{tiles_in(a.size(0)) + std::min(ends.numel(), a.size(0)), tiles_in(out.size(1)), 1},
          {kernel::GroupedProduct::max_threads, 1}},
         kernel::GroupedProduct{input(a), input(b), input(ends), input(addend), output(out),
                                transposed});
  return out;
}

void add_grouped_products(const at::Tensor& sums, const at::Tensor& given_a,
                          const at::Tensor& given_b, const at::Tensor& ends) {
  const at::Tensor a = as_matrix(given_a);
  const at::Tensor b = as_matrix(given_b);
  const at::Tensor stacked = sums.view({-1, b.size(1)});
  expect_same_type(a, b);
  launch(a,
         {{tiles_in(a.size(1)), tiles_in(b.size(1)), ends.numel()},
          {kernel::GroupedOuterProduct::max_threads, 1}},
         kernel::GroupedOuterProduct{input(a), input(b), input(ends), output(stacked)});
}

at::Tensor cutlass_grouped_matmul(const at::Tensor& a, const at::Tensor& b, const at::Tensor& ends,
                                  const at::Tensor& addend) {
  if (!suits_cutlass(a, b, ends)) return fused::grouped_matmul(a, b, ends, addend);
  const at::Tensor out = at::_grouped_mm(a, b, ends);
  return addend.defined() ? out.add_(addend) : out;
}

// CUTLASS rounds one microbatch's products to bf16, before they are added in fp32.
void add_cutlass_grouped_products(const at::Tensor& sums, const at::Tensor& a, const at::Tensor& b,
                                  const at::Tensor& ends) {
  if (!suits_cutlass(a, b, ends)) return fused::add_grouped_products(sums, a, b, ends);
  sums.add_(at::_grouped_mm(a.t(), b, ends));
}

at::Tensor mix_rows(const at::Tensor& given_rows, const at::Tensor& given_slots,
                    const at::Tensor& given_weights, const at::Tensor& given_addend) {
  const at::Tensor rows = as_matrix(given_rows);
  const at::Tensor slots = as_matrix(given_slots);
  const at::Tensor weights = as_matrix(given_weights);
  const at::Tensor addend = as_matrix(given_addend);
  expect_same_type(rows, addend);
  at::Tensor out = rows.new_empty({slots.size(0), rows.size(1)});
  launch(rows, by_packets<kernel::MixRows>(out.size(0), packets_in(out.size(1))),
         kernel::MixRows{input(rows), input(slots), input(weights), input(addend), output(out)});
  return out;
}

MixGradients mix_rows_backward(const at::Tensor& given_gradient, const at::Tensor& given_rows,
                               const at::Tensor& given_slots, const at::Tensor& given_weights) {
  using Kernel = kernel::MixRowsBackward;
  const at::Tensor gradient = as_matrix(given_gradient);
  const at::Tensor rows = as_matrix(given_rows);
  const at::Tensor slots = as_matrix(given_slots);
  const at::Tensor weights = as_matrix(given_weights);
  expect_same_type(gradient, rows);
  MixGradients of{gradient.new_empty({slots.numel(), gradient.size(1)}),
                  rows.defined() ? weights.new_empty(weights.sizes()) : at::Tensor()};
  launch(gradient, {{slots.size(0), 1, 1}, {threads_for<Kernel>(packets_in(gradient.size(1))), 1}},
         Kernel{input(gradient), input(rows), input(slots), input(weights), output(of.rows),
                output(of.weights)});
  return of;
}

}  // namespace actorpp::ops::cuda::fused
