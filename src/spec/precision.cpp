#include "spec/precision.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace actorpp {

using Precision = Topology::Precision;

std::string_view precision_name(Precision precision) {
  if (precision == Precision::Fp32) return "fp32";
  return precision == Precision::Bf16 ? "bf16" : "fp8";
}

int64_t activation_bytes(const ModelSpec& spec) {
  return spec.precision == Precision::Fp32 ? 4 : 2;
}

bool runs_in_fp8(const ModelSpec& spec, const LinearShape& linear) {
  return spec.precision == Precision::Fp8 && linear.whole_inputs() % fp8_multiple == 0 &&
         linear.whole_outputs() % fp8_multiple == 0;
}

std::vector<std::string> linears_left_in_bf16(const ModelSpec& spec) {
  std::vector<std::string> left;
  if (spec.precision != Precision::Fp8) return left;
  const auto note = [&](const LinearShape& linear) {
    if (runs_in_fp8(spec, linear)) return;
    std::vector<std::string> modules;
    modules.reserve(linear.parts.size());
    for (const Projection& part : linear.parts) modules.push_back(part.module);
    const std::string text =
        fmt::format("{} ({} to {})", fmt::join(modules, " + "), linear.inputs, linear.outputs());
    if (std::ranges::count(left, text) == 0) left.push_back(text);
  };
  const auto note_stack = [&](const StackShape& stack) {
    for (const SublayerShape* sublayer : stack.sublayers()) {
      note(sublayer->input);
      if (sublayer->memory) note(*sublayer->memory);
      note(sublayer->output);
    }
  };
  const Architecture& model = *spec.architecture;
  if (model.encoder) note_stack(*model.encoder);
  note_stack(model.decoder);
  return left;
}

std::string amax_history_name(const ModelSpec& spec, const std::string& prefix,
                              const LinearShape& linear) {
  return fmt::format("{}{}.amax_history_{}", prefix, linear.parts.front().module,
                     spec.fp8.amax_history);
}

}  // namespace actorpp
