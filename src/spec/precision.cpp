#include "spec/precision.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "spec/components/components.hpp"

namespace actorpp {

using Precision = Topology::Precision;

std::string_view precision_name(Precision precision) {
  constexpr std::array names = {"fp32", "bf16", "fp8", "fp16"};
  return names.at(static_cast<size_t>(precision));
}

int64_t activation_bytes(const ModelSpec& spec) {
  return spec.precision == Precision::Fp32 ? 4 : 2;
}

bool runs_in_fp8(const ModelSpec& spec, const LayerSpec& layer, const LinearSpec& linear) {
  return spec.precision == Precision::Fp8 && layer.kind == LayerKind::Block && linear.allows_fp8 &&
         linear.inputs % fp8_multiple == 0 && linear.outputs() % fp8_multiple == 0;
}

std::vector<std::string> linears_left_in_bf16(const ModelSpec& spec) {
  std::vector<std::string> left;
  for (const LayerSpec& layer : spec.layers) {
    if (spec.precision != Precision::Fp8 || layer.kind != LayerKind::Block) continue;
    for (const LinearSpec* linear : layer.linears) {
      if (!linear->allows_fp8 || runs_in_fp8(spec, layer, *linear)) continue;
      const auto modules = linear->parts | std::views::transform(&Projection::module);
      const std::string text = fmt::format("{} ({} to {})", fmt::join(modules, " + "),
                                           linear->inputs, linear->outputs());
      if (std::ranges::count(left, text) == 0) left.push_back(text);
    }
  }
  return left;
}

std::string amax_history_name(const ModelSpec& spec, const LinearSpec& linear) {
  return fmt::format("{}.amax_history_{}", linear.parts.front().module, spec.fp8.amax_history);
}

int64_t stored_element_bytes(const ModelSpec& spec, const BucketSpec& bucket) {
  return bucket.nf4_group > 0 ? 4 : activation_bytes(spec);
}

}  // namespace actorpp
