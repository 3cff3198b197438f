#pragma once

#include "actorpp/values.hpp"
#include "spec/model_spec.hpp"

// fp8.communication. Each row has a scale of its own, in one byte, so that a token with outliers
// costs the others nothing, and no other sample in the microbatch changes what arrives.
namespace actorpp {

struct Fp8Rows {
  at::Tensor values;     // [rows, columns]
  at::Tensor exponents;  // bytes [rows, 1]: those of the scales, which are powers of two
};

/// A row with an infinity or a NaN comes back with a NaN, so an overflow is not lost.
Fp8Rows quantize_rows(const at::Tensor& x, at::ScalarType type);
at::Tensor dequantize_rows(const Fp8Rows& rows, at::ScalarType type);

/// Activations or their gradients as they go to another worker: in fp8, if the model asks for that.
Values compress(Values values, bool gradients, const ModelSpec& model);
/// The reverse, in the type of the model's activations.
Values expand(Values values, const ModelSpec& model);

}  // namespace actorpp
