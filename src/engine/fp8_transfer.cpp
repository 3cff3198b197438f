#include "engine/fp8_transfer.hpp"

#include <array>
#include <string>

#include "nn/components/fp8_product.hpp"
#include "nn/model_layer.hpp"
#include "ops/activation_type.hpp"
#include "ops/fp8.hpp"

namespace actorpp {
namespace {

constexpr int fraction_bits = 23;

// T5's position bias is small, and stands for weights.
constexpr std::array compressed_names = {nn::hidden, nn::encoder_output};

std::string exponents_name(std::string_view name) { return std::string(name) + ".exponents"; }

}  // namespace

Fp8Rows quantize_rows(const at::Tensor& x, at::ScalarType type) {
  const at::Tensor largest = x.abs().amax(1, /*keepdim=*/true).to(at::kFloat);
  const ops::Scaled rows = ops::quantize(x, ops::scale_for(largest, type), type);
  return {rows.values, rows.scale.view(at::kInt).bitwise_right_shift(fraction_bits).to(at::kByte)};
}

at::Tensor dequantize_rows(const Fp8Rows& rows, at::ScalarType type) {
  const at::Tensor scale =
      rows.exponents.to(at::kInt).bitwise_left_shift(fraction_bits).view(at::kFloat);
  return ops::dequantize({rows.values, scale}, type);
}

Values compress(Values values, bool gradients, const ModelSpec& model) {
  if (!model.fp8.communication) return values;
  const at::ScalarType type = gradients ? nn::gradient_type(model.fp8) : at::kFloat8_e4m3fn;
  for (const std::string_view name : compressed_names) {
    const Value* value = values.find(name);
    if (value == nullptr) continue;
    const Fp8Rows rows = quantize_rows(value->tensor, type);
    values.set(name, rows.values, value->carries_gradient);
    values.set(exponents_name(name), rows.exponents);
  }
  return values;
}

Values expand(Values values, const ModelSpec& model) {
  if (!model.fp8.communication) return values;
  const at::ScalarType type = ops::activation_type(model.precision);
  for (const std::string_view name : compressed_names) {
    const Value* exponents = values.find(exponents_name(name));
    if (exponents == nullptr) continue;
    const Value* value = values.find(name);
    values.set(name, dequantize_rows({value->tensor, exponents->tensor}, type),
               value->carries_gradient);
    values.erase(exponents_name(name));
  }
  return values;
}

}  // namespace actorpp
