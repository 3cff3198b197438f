#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>

#include "nn/pass.hpp"
#include "ops/fp8.hpp"

namespace actorpp::nn {

at::ScalarType gradient_type(const Topology::Fp8& fp8);

/// A Product whose three multiplications take fp8 operands.
///
/// Delayed scaling reads only `history`, which no pass changes, and notes what it meets by a
/// maximum. So neither the order of microbatches nor recomputing changes a bit.
class Fp8Product {
 public:
  /// `history` is defined only with delayed scaling. `by_columns`: tensor workers split the
  /// outputs.
  Fp8Product(Weight weight, Weight bias, bool transposed, bool by_columns, Weight history,
             const Topology::Fp8& fp8);

  /// False for no rows, and until delayed scaling has a history.
  bool can_multiply(const Variable& x) const;
  Variable operator()(Pass& pass, const Variable& x, const Variable& residual) const;
  /// Notes the amax of `x` and of the result's gradient, where the product was not in fp8.
  void observe(Pass& pass, const Variable& x, Variable& result) const;

 private:
  enum Operand : uint8_t { Input, Gradient };  // the history's rows

  /// For the weight's gradient, one of the two.
  struct SavedInput {
    ops::Scaled transposed;
    at::Tensor gathered;  // as it came, so that GatheredInput can free it until the backward
  };

  /// `what` says which results are wanted.
  ops::Fp8Matrix cast(Operand operand, const at::Tensor& x, ops::Fp8Cast what) const;
  /// Where the step notes that operand's amax; undefined without a history.
  at::Tensor observed(Operand operand) const;
  void cast_weight_if_changed() const;
  void drop_cast_if_resharded() const;
  void backward(Tape& tape, const at::Tensor& gradient, const SavedInput& input, int slot) const;

  Weight weight_;
  Weight bias_;
  bool transposed_;
  bool by_columns_;
  Weight history_;
  bool blockwise_;
  std::array<at::ScalarType, 2> types_;  // by operand

  mutable int64_t weight_revision_ = -1;
  mutable ops::Scaled forward_matrix_;   // [outputs, inputs]
  mutable ops::Scaled backward_matrix_;  // [inputs, outputs]
};

}  // namespace actorpp::nn
