#include "engine/loading.hpp"

#include <algorithm>

#include "ops/ops.hpp"
#include "ops/random_bits.hpp"
#include "store/shards.hpp"

namespace actorpp {
namespace {

constexpr int64_t band_elements = 1 << 20;

/// What a run starts with where nothing is stored.
class InitialValues final : public TensorSource {
 public:
  explicit InitialValues(uint64_t seed) : seed_(seed) {}

  bool has(const ParameterSpec& /*parameter*/, std::string_view /*slot*/) const override {
    return true;
  }

  void read(const ParameterSpec& parameter, std::string_view slot, int64_t first,
            const at::Tensor& into) const override {
    const Initializer& rule = parameter.initializer;
    if (slot != weight_slot || rule.kind == Initializer::Kind::Constant) {
      into.fill_(slot == weight_slot ? rule.value : 0);
    } else {
      draw(rule, ops::random_key(seed_, parameter.name), first, into);
    }
    if (slot == weight_slot && rule.kind == Initializer::Kind::LogOfUniform) {
      constexpr double least = 0.01;
      into.abs_().mul_(1 - least / rule.value).add_(least).log_();
    }
    if (!rule.zero_row) return;
    const int64_t width = parameter.whole_shape().back();
    const Range zeros = overlap({*rule.zero_row * width, width}, {first, into.numel()});
    if (zeros.count > 0) into.narrow(0, zeros.first - first, zeros.count).zero_();
  }

 private:
  static void draw(const Initializer& rule, uint64_t key, int64_t first, const at::Tensor& into) {
    const auto fill = rule.kind == Initializer::Kind::Normal ? ops::fill_normal : ops::fill_uniform;
    int64_t done = 0;
    for (const auto& [rows, columns] : rectangles_of({first, into.numel()}, ops::fill_row_length)) {
      const at::Tensor values = into.narrow(0, done, rows.count * columns.count);
      // A fill starts at the start of a row.
      const at::Tensor drawn =
          columns.first == 0 ? values : values.new_empty({columns.first + columns.count});
      fill(drawn, ops::key_from(key, rows.first, 0), rule.value);
      if (columns.first > 0) values.copy_(drawn.narrow(0, columns.first, columns.count));
      done += values.numel();
    }
  }

  uint64_t seed_;
};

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

void load_slice(const Assignment& assignment, const TensorSlice& slice) {
  const InitialValues initial(assignment.topology.train.seed);
  const auto stored = std::ranges::find_if(assignment.sources, [&](const auto& candidate) {
    return candidate->has(*slice.parameter, slice.slot);
  });
  const TensorSource& source = stored != assignment.sources.end() ? **stored : initial;
  for (const Patch& patch : patches_of(slice)) {
    if (patch.values.dim() == 1) {
      source.read(*slice.parameter, slice.slot, patch.first, patch.values);
    } else {
      read_rectangle(source, slice, patch);
    }
  }
}

}  // namespace actorpp
