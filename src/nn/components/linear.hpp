#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "nn/components/fp8_product.hpp"
#include "nn/components/magnitude.hpp"
#include "nn/pass.hpp"

namespace actorpp::nn {

/// x times one matrix, plus a bias. Its backward returns the input's gradient and defers the
/// weights'.
class Product {
 public:
  /// The weight is [outputs, inputs], or the reverse if `transposed`.
  explicit Product(Weight weight, Weight bias = {}, bool transposed = false);

  /// Adds `residual`, if there is one, in the same call.
  Variable operator()(Pass& pass, const Variable& x, const Variable& residual = {}) const;
  /// Adds the product to `sum`'s columns from `first_column` on, in place.
  void add_to(Pass& pass, const Variable& x, Variable& sum, int64_t first_column) const;

 private:
  at::Tensor forward_matrix() const;
  at::Tensor product_with(const at::Tensor& x, const at::Tensor& addend) const;
  at::Tensor input_to_save(const Pass& pass, const Variable& x) const;
  void backward(Tape& tape, const at::Tensor& gradient, const at::Tensor& input, int slot) const;

  Weight weight_;
  Weight bias_;
  bool transposed_;
  at::Tensor forward_matrix_;   // [inputs, outputs]
  at::Tensor backward_matrix_;  // [outputs, inputs]
};

/// Projections of one input as one product, with a LoRA adapter on each that has one. Of a
/// tensor-parallel linear it computes this worker's columns, or its partial sum.
class Linear {
 public:
  Linear(const LayerWeights& weights, const LinearSpec& spec);

  Variable operator()(Pass& pass, const Variable& x, const Variable& residual = {}) const;

 private:
  struct Adapter {
    Product down;
    Product up;
    int64_t first_column = 0;
  };

  /// Projections that are neighbours in one bucket: all, unless tensor workers share a key head,
  /// only some are trained, or DoRA scales them.
  struct Fused {
    Product product;
    std::optional<Fp8Product> fp8;  // replaces `product` whenever it can multiply
    std::vector<Adapter> adapters;
    std::optional<Magnitude> magnitude;  // it adds the bias then

    Variable multiply(Pass& pass, const Variable& x, const Variable& residual) const;
  };

  void add_fused(const LayerWeights& weights, const LinearSpec& spec,
                 std::span<const Projection> parts);
  Variable apply(Pass& pass, const Fused& fused, const Variable& x, const Variable& residual) const;
  void adapt(Pass& pass, const Adapter& adapter, const Variable& x, Variable& result) const;

  std::vector<Fused> fused_;
  int64_t first_column_ = 0;  // of the first projection, among the unsplit one's
  double adapter_scale_ = 1;
  double adapter_dropout_ = 0;
};

}  // namespace actorpp::nn
