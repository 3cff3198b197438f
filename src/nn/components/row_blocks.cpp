#include "nn/components/row_blocks.hpp"

#include <vector>

#include "ops/indices.hpp"
#include "ops/ops.hpp"

namespace actorpp::nn {
namespace {

/// Calls use(block, its rows that `ids` name, their places in `ids`).
template <class Use>
void each_named_rows(const RowBlocks& matrix, std::span<const int64_t> ids,
                     std::optional<int64_t> skipped, const Use& use) {
  matrix([&](int64_t first, const at::Tensor& block) {
    std::vector<int64_t> rows;
    std::vector<int64_t> places;
    const int64_t end = first + block.size(0);
    for (int64_t place = 0; place < std::ssize(ids); ++place) {
      if (ids[place] < first || ids[place] >= end || ids[place] == skipped) continue;
      rows.push_back(ids[place] - first);
      places.push_back(place);
    }
    if (rows.empty()) return;
    use(block, index_tensor(rows, block.device()), index_tensor(places, block.device()));
  });
}

}  // namespace

at::Tensor multiply_transposed(const at::Tensor& x, const RowBlocks& matrix, int64_t vocabulary) {
  at::Tensor result = x.new_empty({x.size(0), vocabulary});
  matrix([&](int64_t first, const at::Tensor& block) {
    ops::matmul_into(result.narrow(1, first, block.size(0)), x, block.t());
  });
  return result;
}

at::Tensor multiply_by_blocks(const at::Tensor& x, const RowBlocks& matrix, int64_t width,
                              const at::Tensor& addend) {
  // In fp32, so that it rounds once however many blocks there are.
  const at::Tensor sum = x.new_zeros({x.size(0), width}, at::kFloat);
  matrix([&](int64_t first, const at::Tensor& block) {
    ops::matmul_into(sum, x.narrow(1, first, block.size(0)), block, sum);
  });
  if (addend.defined()) sum.add_(addend);
  return sum.to(x.scalar_type());
}

void add_product(const RowBlocks& matrix, const at::Tensor& left, const at::Tensor& right) {
  matrix([&](int64_t first, const at::Tensor& block) {
    ops::matmul_into(block, left.narrow(1, first, block.size(0)).t(), right, block);
  });
}

void copy_rows(const at::Tensor& into, const RowBlocks& matrix, std::span<const int64_t> ids) {
  each_named_rows(matrix, ids, std::nullopt,
                  [&](const at::Tensor& block, const at::Tensor& named, const at::Tensor& places) {
                    into.index_copy_(0, places, block.index_select(0, named));
                  });
}

void add_rows(const RowBlocks& matrix, std::span<const int64_t> ids, const at::Tensor& rows,
              std::optional<int64_t> skipped) {
  each_named_rows(matrix, ids, skipped,
                  [&](const at::Tensor& block, const at::Tensor& named, const at::Tensor& places) {
                    block.index_add_(0, named,
                                     rows.index_select(0, places).to(block.scalar_type()));
                  });
}

}  // namespace actorpp::nn
