#include "modules/product_node.hpp"

#include <torch/csrc/autograd/generated/Functions.h>

#include <algorithm>
#include <utility>

namespace actorpp::modules {

std::optional<ProductNode> ProductNode::of(torch::autograd::Node& node) {
  namespace nodes = torch::autograd::generated;
  if (auto* mm = dynamic_cast<nodes::MmBackward0*>(&node)) {
    return ProductNode(0, {&mm->self_, &mm->mat2_});
  }
  if (auto* addmm = dynamic_cast<nodes::AddmmBackward0*>(&node)) {
    return ProductNode(1, {&addmm->mat1_, &addmm->mat2_});
  }
  if (auto* bmm = dynamic_cast<nodes::BmmBackward0*>(&node)) {
    return ProductNode(0, {&bmm->self_, &bmm->mat2_});
  }
  if (auto* baddbmm = dynamic_cast<nodes::BaddbmmBackward0*>(&node)) {
    return ProductNode(1, {&baddbmm->batch1_, &baddbmm->batch2_});
  }
  if (auto* convolution = dynamic_cast<nodes::ConvolutionBackward0*>(&node)) {
    return ProductNode(0, {&convolution->input_, &convolution->weight_});
  }
  return std::nullopt;
}

at::Tensor ProductNode::read_by(size_t edge) const {
  return is_factor(edge) ? saved_.at(edge == first_edge_ ? 1 : 0)->unpack() : at::Tensor();
}

void ProductNode::hold_for(const std::vector<size_t>& edges) {
  for (const size_t index : {0, 1}) {
    const at::Tensor factor = saved_.at(index)->unpack();
    if (!factor.defined()) continue;
    // Detached, or it would keep the graph before it alive. A convolution takes a factor's shape
    // from the tensor, even where it does not need the values.
    const bool read = std::ranges::count(edges, first_edge_ + 1 - index) > 0;
    held_.at(index) = read ? factor.detach() : factor.new_empty({}).expand(factor.sizes());
  }
}

void ProductNode::restore() {
  for (const size_t index : {0, 1}) {
    *saved_.at(index) =
        torch::autograd::SavedVariable(std::exchange(held_.at(index), {}), /*is_output=*/false);
  }
}

}  // namespace actorpp::modules
