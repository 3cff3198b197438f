#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/edge.h>

#include <utility>
#include <vector>

namespace actorpp::modules {

using Edges = std::vector<torch::autograd::Edge>;

/// The gradients that a backward starts from, and where each enters autograd's graph.
struct Seeds {
  Edges edges;
  std::vector<at::Tensor> gradients;

  /// An undefined gradient is zero, and is left out.
  void add(torch::autograd::Edge edge, at::Tensor gradient) {
    if (!gradient.defined()) return;
    edges.push_back(std::move(edge));
    gradients.push_back(std::move(gradient));
  }
};

/// The gradient at each of `wanted`, undefined where none arrives. It runs on this thread, and
/// frees each seed and saved tensor after its use.
std::vector<at::Tensor> differentiate(Seeds seeds, const Edges& wanted);

}  // namespace actorpp::modules
