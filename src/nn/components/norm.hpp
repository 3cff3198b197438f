#pragma once

#include "nn/pass.hpp"

namespace actorpp::nn {

class Norm {
 public:
  Norm(const LayerWeights& weights, const NormSpec& spec);

  Variable operator()(Pass& pass, const Variable& x) const;
  /// Adds `branch` to x, and returns the norm of that sum.
  Variable after_adding(Pass& pass, Variable& x, const Variable& branch) const;

 private:
  at::Tensor gain() const { return zero_centered_ ? weight_.value.add(1) : weight_.value; }
  Variable record(Pass& pass, const Variable& x, ops::Normalized normalized) const;

  ops::NormKind kind_;
  double epsilon_;
  Weight weight_;
  Weight bias_;
  bool partial_gradient_;
  bool zero_centered_;
};

}  // namespace actorpp::nn
