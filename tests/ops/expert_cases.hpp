#pragma once

#include <ATen/ops/tensor.h>

#include <ATen/ops/repeat_interleave.h>
#include <vector>

#include "ops/experts.hpp"
#include "tests/ops/support.hpp"

// Checks of the experts' operations on any device. `place` gives an operand its device and type.
namespace actorpp::ops::testing {

/// Against a product for each row with its own copy of its group's matrix.
template <class Place>
void check_grouped_products(const std::vector<int64_t>& counts, int64_t depth, int64_t columns,
                            const Place& place, double limit) {
  INFO(counts.size(), " groups of ", depth, " x ", columns);
  const at::Tensor sizes = at::tensor(counts);
  const at::Tensor groups = at::repeat_interleave(sizes);
  const at::Tensor a = place(normal({groups.numel(), depth}, 1));
  const at::Tensor addend = place(normal({groups.numel(), columns}, 2));
  const at::Tensor ends = sizes.cumsum(0, at::kInt).to(a.device());
  for (const at::Tensor& b : {place(normal({sizes.numel(), depth, columns}, 3)),
                              place(normal({sizes.numel(), columns, depth}, 3)).mT()}) {
    const at::Tensor expected =
        wide(b.cpu()).index_select(0, groups).mul(wide(a.cpu()).unsqueeze(2)).sum(1);
    CHECK(error(grouped_matmul(a, b, ends, {}).cpu(), expected) < limit);
    CHECK(error(grouped_matmul(a, b, ends, addend).cpu(), expected.add(addend.cpu())) < limit);
  }
  const at::Tensor before = normal({sizes.numel(), depth, columns}, 4);
  const at::Tensor sums = before.clone().to(a.device());
  add_grouped_products(sums, a, addend, ends);
  const at::Tensor outer = wide(a.cpu()).unsqueeze(2).mul(wide(addend.cpu()).unsqueeze(1));
  CHECK(error(sums.cpu(), wide(before).index_add(0, groups, outer)) < limit);
}

template <class Place>
void check_grouped_products(const Place& place, double limit) {
  check_grouped_products({0, 0}, 8, 8, place, limit);
  check_grouped_products({1}, 1, 1, place, limit);
  check_grouped_products({0, 5, 0, 0, 70, 1, 0}, 19, 70, place, limit);
  check_grouped_products({64, 0, 3, 129}, 72, 16, place, limit);  // for CUTLASS
}

/// Against a product with the matrix that has each token's weights at its slots.
template <class Place>
void check_mixing(int64_t tokens, int64_t choices, int64_t width, const Place& place,
                  double limit) {
  INFO(tokens, " x ", choices, " x ", width);
  const at::Tensor rows = place(normal({tokens * choices, width}, 1));
  const at::Tensor other = place(normal({tokens, width}, 2));
  const at::Tensor slots = normal({tokens * choices}, 3).argsort().view({tokens, choices});
  const at::Tensor weights = normal({tokens, choices}, 4);
  const at::Tensor none = wide(weights).new_zeros({tokens, tokens * choices});
  const at::Tensor mixing = none.scatter(1, slots, wide(weights));
  const at::Tensor own_slots = slots.to(rows.device());
  const at::Tensor own_weights = weights.to(rows.device());

  CHECK(error(mix_rows(rows, own_slots, own_weights, other).cpu(),
              mixing.mm(wide(rows.cpu())).add(other.cpu())) < limit);
  CHECK(error(mix_rows(rows, own_slots, {}, {}).cpu(),
              none.scatter(1, slots, 1).mm(wide(rows.cpu()))) < limit);
  const MixGradients of = mix_rows_backward(other, rows, own_slots, own_weights);
  CHECK(error(of.rows.cpu(), mixing.t().mm(wide(other.cpu()))) < limit);
  CHECK(error(of.weights.cpu(), wide(other.cpu()).mm(wide(rows.cpu()).t()).gather(1, slots)) <
        limit);
  CHECK(mix_rows_backward(other, {}, own_slots, own_weights).rows.equal(of.rows));
}

template <class Place>
void check_mixing(const Place& place, double limit) {
  check_mixing(0, 2, 8, place, limit);
  check_mixing(1, 1, 1, place, limit);
  check_mixing(33, 3, 70, place, limit);
  check_mixing(3, 8, 9001, place, limit);
}

}  // namespace actorpp::ops::testing
