#pragma once

#include "nn/pass.hpp"
#include "nn/weights.hpp"

namespace actorpp::nn {

/// DoRA's scale on each output of an adapted linear: its magnitude, over the norm of its row of
/// the adapted matrix. As in the paper, no gradient goes through that norm.
class Magnitude {
 public:
  /// The adapted matrix is base + scale * up @ down.
  struct Direction {
    Weight base;
    bool transposed = false;
    Weight down;
    Weight up;
    double scale = 1;
    bool row_parallel = false;  // the tensor workers divide each row
  };

  Magnitude(Direction direction, Weight magnitude, Weight bias)
      : direction_(std::move(direction)),
        magnitude_(std::move(magnitude)),
        bias_(std::move(bias)) {}

  /// Scales x times the adapted matrix, and adds the bias.
  Variable operator()(Pass& pass, const Variable& product) const;

 private:
  /// In fp32. They are kept until the adapter changes.
  const at::Tensor& inverse_norms(const Pass& pass) const;

  Direction direction_;
  Weight magnitude_;
  Weight bias_;
  mutable at::Tensor inverse_norms_;
  mutable int64_t revision_ = -1;
};

}  // namespace actorpp::nn
