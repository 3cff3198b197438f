#include "engine/loading.hpp"

#include <algorithm>

#include "store/shards.hpp"

namespace actorpp {
namespace {

constexpr int64_t band_elements = 1 << 20;

/// Reads whole rows, a few at a time, and keeps the patch's columns.
void read_rectangle(const TensorSource& source, const TensorSlice& slice, const Patch& patch) {
  const int64_t width = slice.parameter->whole_shape().back();
  const int64_t column = patch.first % width;
  int64_t first = patch.first - column;
  for (const at::Tensor& rows : patch.values.split(std::max<int64_t>(1, band_elements / width))) {
    const at::Tensor band = rows.new_empty({rows.size(0), width});
    source.read(*slice.parameter, slice.slot, first, band.view({-1}));
    rows.copy_(band.narrow(1, column, rows.size(1)));
    first += band.numel();
  }
}

}  // namespace

void load_slice(const TensorSource& source, const TensorSlice& slice) {
  for (const Patch& patch : patches_of(slice)) {
    if (patch.values.dim() == 1) {
      source.read(*slice.parameter, slice.slot, patch.first, patch.values);
    } else {
      read_rectangle(source, slice, patch);
    }
  }
}

}  // namespace actorpp
