#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <array>
#include <optional>
#include <vector>

namespace actorpp::modules {

/// Autograd's node for a matrix product or a convolution. It computes each edge's gradient apart
/// from the others, and a factor's gradient reads only the other factor.
class ProductNode {
 public:
  /// Empty for any other node. `node` must outlive the result.
  static std::optional<ProductNode> of(torch::autograd::Node& node);

  /// Any other edge leads to the addend, such as a bias.
  bool is_factor(size_t edge) const { return edge == first_edge_ || edge == first_edge_ + 1; }
  /// The saved tensor that this edge's gradient reads. The addend's reads none.
  at::Tensor read_by(size_t edge) const;

  /// Holds on to what `edges` read, since running the node frees its saved tensors.
  void hold_for(const std::vector<size_t>& edges);
  /// Makes that the node's only saved data.
  void restore();

 private:
  using Factors = std::array<torch::autograd::SavedVariable*, 2>;
  ProductNode(size_t first_edge, Factors saved) : first_edge_(first_edge), saved_(saved) {}

  size_t first_edge_;  // the second factor's follows it
  Factors saved_;
  std::array<at::Tensor, 2> held_;
};

}  // namespace actorpp::modules
