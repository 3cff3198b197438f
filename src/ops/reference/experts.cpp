#include "ops/reference/reference.hpp"

namespace actorpp::ops::reference {
namespace {

/// Calls visit(group, first row, rows). On a GPU it waits for `ends`.
template <class Visit>
void each_group(const at::Tensor& ends, const Visit& visit) {
  const at::Tensor here = ends.cpu().contiguous();
  for (int64_t group = 0, first = 0; group < here.numel(); ++group) {
    const int64_t end = here.const_data_ptr<int32_t>()[group];
    if (end > first) visit(group, first, end - first);
    first = end;
  }
}

at::Tensor chosen_rows(const at::Tensor& rows, const at::Tensor& slots) {
  return rows.index_select(0, slots.flatten())
      .view({slots.size(0), slots.size(1), rows.size(1)})
      .to(wide_type(rows));
}

}  // namespace

at::Tensor grouped_matmul(const at::Tensor& a, const at::Tensor& b, const at::Tensor& ends,
                          const at::Tensor& addend) {
  at::Tensor out = a.new_empty({a.size(0), b.size(2)});
  each_group(ends, [&](int64_t group, int64_t first, int64_t count) {
    reference::matmul_into(out.narrow(0, first, count), a.narrow(0, first, count), b[group],
                           addend.defined() ? addend.narrow(0, first, count) : addend);
  });
  return out;
}

void add_grouped_products(const at::Tensor& sums, const at::Tensor& a, const at::Tensor& b,
                          const at::Tensor& ends) {
  each_group(ends, [&](int64_t group, int64_t first, int64_t count) {
    const at::Tensor sum = sums[group];
    reference::matmul_into(sum, a.narrow(0, first, count).t(), b.narrow(0, first, count), sum);
  });
}

at::Tensor mix_rows(const at::Tensor& rows, const at::Tensor& slots, const at::Tensor& weights,
                    const at::Tensor& addend) {
  const at::Tensor chosen = chosen_rows(rows, slots);
  const at::Tensor sum = (weights.defined() ? chosen.mul_(weights.unsqueeze(2)) : chosen).sum(1);
  return (addend.defined() ? sum.add_(addend) : sum).type_as(rows);
}

MixGradients mix_rows_backward(const at::Tensor& gradient, const at::Tensor& rows,
                               const at::Tensor& slots, const at::Tensor& weights) {
  const at::Tensor each = gradient.to(wide_type(gradient)).unsqueeze(1);
  const at::Tensor scaled = each.mul(weights.unsqueeze(2)).flatten(0, 1).type_as(gradient);
  return {scaled.new_empty(scaled.sizes()).index_copy_(0, slots.flatten(), scaled),
          rows.defined() ? chosen_rows(rows, slots).mul_(each).sum(2) : at::Tensor()};
}

}  // namespace actorpp::ops::reference
