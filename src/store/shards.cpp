#include "store/shards.hpp"

#include <algorithm>

namespace actorpp {
namespace {

/// A shard's runs of the whole's first `dimensions`, taken as one.
std::vector<Range> flat_runs(const Shard& shard, int dimensions) {
  std::vector<Range> runs = {{0, 1}};
  for (int dimension = 0; dimension < dimensions; ++dimension) {
    const int64_t size = shard.whole_shape[dimension];
    const auto divided = shard.runs.find(dimension);
    std::vector<Range> inner;
    for (const auto [first, count] : runs) {
      if (divided == shard.runs.end()) {
        inner.push_back({first * size, count * size});
        continue;
      }
      for (int64_t index = first; index < first + count; ++index) {
        for (const Range& run : divided->second) {
          inner.push_back({index * size + run.first, run.count});
        }
      }
    }
    runs = std::move(inner);
  }
  return runs;
}

/// Calls visit(part of `held`, where that starts in the whole), for `runs` that lie end to end.
template <class Visit>
void each_overlap(const std::vector<Range>& runs, Range held, const Visit& visit) {
  for (int64_t start = 0; const Range& run : runs) {
    if (const Range both = overlap({start, run.count}, held); both.count > 0) {
      visit(Range{both.first - held.first, both.count}, run.first + both.first - start);
    }
    start += run.count;
  }
}

std::vector<Patch> row_patches(const TensorSlice& slice, const Shard& shard) {
  std::vector<Patch> patches;
  each_overlap(flat_runs(shard, static_cast<int>(shard.whole_shape.size())),
               {slice.offset, slice.values.numel()}, [&](Range part, int64_t first) {
                 patches.push_back({first, slice.values.narrow(0, part.first, part.count)});
               });
  return patches;
}

std::vector<Patch> column_patches(const TensorSlice& slice, const Shard& shard) {
  const int last = static_cast<int>(shard.whole_shape.size()) - 1;
  const std::vector<Range> row_runs = flat_runs(shard, last);
  const int64_t width = slice.parameter->shape.back();
  std::vector<Patch> patches;
  for (const Rectangle& held : rectangles_of({slice.offset, slice.values.numel()}, width)) {
    const at::Tensor values =
        slice.values
            .narrow(0, held.rows.first * width + held.columns.first - slice.offset,
                    held.rows.count * held.columns.count)
            .view({held.rows.count, held.columns.count});
    each_overlap(row_runs, held.rows, [&](Range rows, int64_t row) {
      each_overlap(shard.runs.at(last), held.columns, [&](Range columns, int64_t column) {
        patches.push_back(
            {row * shard.whole_shape.back() + column,
             values.narrow(0, rows.first, rows.count).narrow(1, columns.first, columns.count)});
      });
    });
  }
  return patches;
}

at::Tensor place_in_whole(const TensorSlice& slice, const Patch& patch, const at::Tensor& whole) {
  if (patch.values.dim() == 1) return whole.narrow(0, patch.first, patch.values.numel());
  const int64_t width = slice.parameter->whole_shape().back();
  return whole.as_strided(patch.values.sizes(), {width, 1}, whole.storage_offset() + patch.first);
}

}  // namespace

bool has_rectangles(const ParameterSpec& parameter) {
  const int last = static_cast<int>(parameter.shape.size()) - 1;
  return parameter.shard && last > 0 && parameter.shard->runs.contains(last);
}

std::vector<Patch> patches_of(const TensorSlice& slice) {
  if (slice.values.numel() == 0) return {};
  const auto& shard = slice.parameter->shard;
  if (!shard) return {{slice.offset, slice.values}};
  return has_rectangles(*slice.parameter) ? column_patches(slice, *shard)
                                          : row_patches(slice, *shard);
}

void scatter_into_whole(const TensorSlice& slice, const at::Tensor& whole) {
  for (const Patch& patch : patches_of(slice))
    place_in_whole(slice, patch, whole).copy_(patch.values);
}

void gather_from_whole(const TensorSlice& slice, const at::Tensor& whole) {
  for (const Patch& patch : patches_of(slice))
    patch.values.copy_(place_in_whole(slice, patch, whole));
}

std::vector<Rectangle> rectangles_of(Range run, int64_t width) {
  std::vector<Rectangle> rectangles;
  for (int64_t at = run.first, left = run.count; left > 0;) {
    const int64_t columns = std::min(left, width - at % width);
    const int64_t rows = columns == width ? left / width : 1;
    rectangles.push_back({{at / width, rows}, {at % width, columns}});
    at += rows * columns;
    left -= rows * columns;
  }
  return rectangles;
}

Range overlap(Range one, Range other) {
  const int64_t first = std::max(one.first, other.first);
  const int64_t end = std::min(one.first + one.count, other.first + other.count);
  return {first, std::max<int64_t>(0, end - first)};
}

}  // namespace actorpp
