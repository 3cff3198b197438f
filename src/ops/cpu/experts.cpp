#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>

#include "ops/cpu/gemm.hpp"
#include "ops/cpu/halves.hpp"
#include "ops/cpu/support.hpp"
#include "ops/cpu/tuned.hpp"

namespace actorpp::ops::cpu {
namespace {

/// Calls visit(group, first row, rows). Threads divide the groups if there are enough of them, and
/// else each product.
template <class Visit>
void each_expert(const at::Tensor& ends, int64_t multiply_adds, const Visit& visit) {
  constexpr int64_t groups_a_thread = 4;
  const auto* end_of = ends.const_data_ptr<int32_t>();
  const int64_t groups = ends.numel();
  const auto run = [&](int64_t begin, int64_t end) {
    const at::AutoDispatchBelowADInplaceOrView without_autograd;
    for (int64_t group = begin; group < end; ++group) {
      const int64_t first = group == 0 ? 0 : end_of[group - 1];
      if (end_of[group] > first) visit(group, first, end_of[group] - first);
    }
  };
  const int threads = at::get_num_threads();
  if (groups < groups_a_thread * threads) return run(0, groups);
  // Each thread takes the groups that start in its share of the rows.
  const int64_t rows = end_of[groups - 1];
  const auto group_at = [&](int64_t row) {
    return row == 0 ? 0 : std::lower_bound(end_of, end_of + groups, row) - end_of + 1;
  };
  parallel_for(rows, multiply_adds / multiply_adds_an_element,
               [&](int64_t begin, int64_t end) { run(group_at(begin), group_at(end)); });
}

at::Tensor dense_floats(const Kernels& kernels, const at::Tensor& x) {
  return x.defined() ? halves::widened(kernels, x).contiguous() : x;
}

at::Tensor in_type_of(const Kernels& kernels, const at::Tensor& like, const at::Tensor& x) {
  if (!halves::takes(like)) return x;
  at::Tensor result = halves::empty(x.sizes(), like.scalar_type());
  halves::round_into(kernels, result, x);
  return result;
}

}  // namespace

at::Tensor grouped_matmul(const at::Tensor& a, const at::Tensor& b, const at::Tensor& ends,
                          const at::Tensor& addend) {
  const int64_t sizes[] = {a.size(0), b.size(2)};
  at::Tensor out = halves::takes(a) ? halves::empty(sizes, a.scalar_type()) : empty_floats(sizes);
  each_expert(ends, b.size(1) * b.size(2), [&](int64_t group, int64_t first, int64_t count) {
    gemm_into(out.narrow(0, first, count), a.narrow(0, first, count), b[group],
              addend.defined() ? addend.narrow(0, first, count) : addend);
  });
  return out;
}

void add_grouped_products(const at::Tensor& sums, const at::Tensor& a, const at::Tensor& b,
                          const at::Tensor& ends) {
  each_expert(ends, a.size(1) * b.size(1), [&](int64_t group, int64_t first, int64_t count) {
    const at::Tensor sum = sums[group];
    gemm_into(sum, a.narrow(0, first, count).t(), b.narrow(0, first, count), sum);
  });
}

at::Tensor mix_rows(const Kernels& kernels, const at::Tensor& rows, const at::Tensor& slots,
                    const at::Tensor& weights, const at::Tensor& addend) {
  const at::Tensor from = dense_floats(kernels, rows);
  const at::Tensor start = dense_floats(kernels, addend);
  const at::Tensor factors = dense_floats(kernels, weights);
  const at::Tensor places = slots.contiguous();
  const int64_t width = rows.size(1);
  const int64_t choices = slots.size(1);
  const at::Tensor out = empty_floats({slots.size(0), width});
  parallel_for(slots.size(0), choices * width, [&](int64_t begin, int64_t end) {
    const auto* slot = places.const_data_ptr<int64_t>();
    const float* weight = floats(factors);
    for (int64_t token = begin; token < end; ++token) {
      float* sum = floats(out) + token * width;
      const float* before = start.defined() ? floats(start) + token * width : nullptr;
      for (int64_t at = token * choices; at < (token + 1) * choices; ++at, before = sum) {
        kernels.scale_and_add(sum, floats(from) + slot[at] * width,
                              weight != nullptr ? weight[at] : 1, before, width);
      }
    }
  });
  return in_type_of(kernels, rows, out);
}

MixGradients mix_rows_backward(const Kernels& kernels, const at::Tensor& gradient,
                               const at::Tensor& rows, const at::Tensor& slots,
                               const at::Tensor& weights) {
  const at::Tensor of_sums = dense_floats(kernels, gradient);
  const at::Tensor mixed = dense_floats(kernels, rows);
  const at::Tensor factors = weights.contiguous();
  const at::Tensor places = slots.contiguous();
  const int64_t width = gradient.size(1);
  const int64_t choices = slots.size(1);
  const at::Tensor of_rows = empty_floats({slots.numel(), width});
  const at::Tensor of_weights = rows.defined() ? empty_floats(slots.sizes()) : at::Tensor();
  parallel_for(slots.numel(), 2 * width, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      const float* of_sum = floats(of_sums) + at / choices * width;
      const int64_t row = places.const_data_ptr<int64_t>()[at] * width;
      kernels.scale_and_add(floats(of_rows) + row, of_sum, floats(factors)[at], nullptr, width);
      if (rows.defined()) floats(of_weights)[at] = kernels.dot(of_sum, floats(mixed) + row, width);
    }
  });
  return {in_type_of(kernels, gradient, of_rows), of_weights};
}

}  // namespace actorpp::ops::cpu
