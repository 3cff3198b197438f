#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>
#include <vector>

#include "actorpp/topology.hpp"

// The arithmetic of torch.optim.Muon.
namespace actorpp {

inline constexpr std::string_view momentum_slot = "momentum_buffer";

/// Updates `buffer`, and replaces the gradient by its Nesterov momentum.
void muon_momentum(const at::Tensor& gradient, const at::Tensor& buffer, double gradient_scale,
                   double momentum);

/// The Newton-Schulz iteration on a whole matrix in bf16, which it may overwrite.
at::Tensor orthogonalize(const at::Tensor& matrix);

/// The factor on the learning rate for a matrix, or a stack of them.
double muon_lr_factor(Topology::AdjustLr rule, const std::vector<int64_t>& shape);

}  // namespace actorpp
