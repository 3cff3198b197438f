// Each node of the graph goes to B or to W, and every edge from B's nodes to W's is cut. A product
// with such an edge runs in both passes, each time with only that pass's edges. Any other node
// might compute all its gradients at once, so it runs in B, and W starts from its results.
#include "modules/split_backward.hpp"

#include <torch/csrc/autograd/functions/tensor.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <set>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

#include "modules/product_node.hpp"

namespace actorpp::modules {
namespace {

using torch::autograd::Edge;
using torch::autograd::Node;

/// Every node comes after those that it has edges to. No address decides the order.
std::vector<Node*> leaves_first(const Edges& roots) {
  std::vector<Node*> nodes;
  std::unordered_set<Node*> seen;
  const auto visit = [&](const Edges& edges) {
    for (const Edge& edge : edges) {
      if (edge.is_valid() && seen.insert(edge.function.get()).second) {
        nodes.push_back(edge.function.get());
      }
    }
  };
  visit(roots);
  for (size_t next = 0; next < nodes.size();) visit(nodes[next++]->next_edges());
  std::ranges::stable_sort(nodes, {}, &Node::topological_nr);
  return nodes;
}

/// What often lies between a parameter and a product, and saves no weights. Autograd cannot list a
/// node's saved tensors, so any other node is taken to read them.
bool saves_no_weights(const Node& node) {
  static const std::set<std::string_view> names = {
      "AddBackward0",       "AliasBackward0",     "AsStridedBackward0",      "CatBackward0",
      "CloneBackward0",     "DivBackward1",       "EmbeddingBackward0",      "ExpandBackward0",
      "MulBackward1",       "PermuteBackward0",   "ReshapeAliasBackward0",   "SelectBackward0",
      "SliceBackward0",     "SplitBackward0",     "SplitWithSizesBackward0", "SqueezeBackward0",
      "SqueezeBackward1",   "SqueezeBackward2",   "StackBackward0",          "TBackward0",
      "ToCopyBackward0",    "TransposeBackward0", "UnbindBackward0",         "UnsafeViewBackward0",
      "UnsqueezeBackward0", "ViewBackward0"};
  return names.contains(node.name());
}

/// Stands in B for one input of a node of W's, and sums the gradients that arrive for it.
class StandIn final : public Node {
 public:
  explicit StandIn(const Edge& edge) {
    // Autograd reduces a broadcast gradient to this shape.
    const auto& input = edge.function->input_metadata(edge.input_nr);
    add_input_metadata(input.options(), input.shape_as_dim_vector(), input.is_tensor_subclass(),
                       input.is_nested_tensor(), input.grad_dtype());
  }

 private:
  std::vector<at::Tensor> apply(std::vector<at::Tensor>&& /*gradients*/) override { return {}; }
};

class GradientRecorder final : public torch::autograd::FunctionPreHook {
 public:
  explicit GradientRecorder(at::Tensor& into) : into_(&into) {}

  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& gradients) override {
    *into_ = gradients.front();
    return gradients;
  }

 private:
  at::Tensor* into_;
};

class GraphSplit {
 public:
  GraphSplit(const Edges& roots, const Edges& inputs, const Edges& parameters,
             const std::vector<at::Tensor>& transient)
      : transient_(transient) {
    for (const Edge& input : inputs) passes_[input.function.get()] = Pass::Input;
    for (const Edge& parameter : parameters) {
      passes_[parameter.function.get()] =
          hooks_can_wait(*parameter.function) ? Pass::Weight : Pass::Input;
    }
    for (Node* node : leaves_first(roots)) {
      if (!passes_.contains(node)) passes_.emplace(node, assign(*node));
    }
  }

  /// Returns the gradients that B finds at `wanted`, and adds W's seeds to `later`.
  std::vector<at::Tensor> run_input_pass(Seeds seeds, Edges wanted, Seeds& later) {
    Seeds now;
    for (size_t index = 0; index < seeds.edges.size(); ++index) {
      Seeds& pass = pass_of(seeds.edges[index]) == Pass::Weight ? later : now;
      pass.add(std::move(seeds.edges[index]), std::move(seeds.gradients[index]));
    }
    const size_t asked = wanted.size();
    for (const Edge& edge : crossing_) wanted.push_back(stand_ins_.at(edge));
    std::vector<at::Tensor> found = differentiate(std::move(now), wanted);

    for (size_t index = 0; index < crossing_.size(); ++index) {
      later.add(crossing_[index], found[asked + index]);
    }
    found.resize(asked);
    for (SplitProduct& split : products_) {
      // The recorded gradient has been through the hooks.
      split.node->tensor_pre_hooks().clear();
      split.node->retains_grad_hooks().clear();
      split.node->pre_hooks().clear();
      split.node->next_edges() = std::move(split.weight_edges);
      split.product.restore();
      later.add({split.node, 0}, split.gradient);
    }
    return found;
  }

 private:
  enum class Pass { None, Input, Weight };  // None: it leads to no input or parameter

  struct SplitProduct {
    std::shared_ptr<Node> node;
    ProductNode product;
    Edges weight_edges;
    at::Tensor gradient;  // of its result
  };

  Pass pass_of(const Edge& edge) const {
    return edge.is_valid() ? passes_.at(edge.function.get()) : Pass::None;
  }

  /// A user's hook may read anything.
  bool hooks_can_wait(Node& node) const {
    return transient_.empty() || (node.tensor_pre_hooks().empty() && node.pre_hooks().empty() &&
                                  node.post_hooks().empty());
  }

  bool is_transient(const at::Tensor& tensor) const {
    if (!tensor.defined() || !tensor.has_storage()) return false;
    return std::ranges::any_of(transient_,
                               [&](const at::Tensor& other) { return other.is_alias_of(tensor); });
  }

  Pass assign(Node& node) {
    size_t needed = 0;
    std::vector<size_t> deferrable;
    for (size_t edge = 0; edge < node.num_outputs(); ++edge) {
      const Pass next = pass_of(node.next_edge(edge));
      if (next != Pass::None) ++needed;
      if (next == Pass::Weight) deferrable.push_back(edge);
    }
    if (deferrable.empty()) return needed > 0 ? Pass::Input : Pass::None;

    std::optional<ProductNode> product = ProductNode::of(node);
    if (product) {
      std::erase_if(deferrable, [&](size_t edge) { return is_transient(product->read_by(edge)); });
    } else if (!transient_.empty() && !saves_no_weights(node)) {
      deferrable.clear();
    }
    if (deferrable.size() == needed && hooks_can_wait(node)) {
      if (product) {
        product->hold_for(deferrable);
        product->restore();
      }
      return Pass::Weight;
    }
    // A post-hook expects all the gradients at once. A bias alone is not worth its memory.
    if (product && deferrable.size() < needed && node.post_hooks().empty() &&
        std::ranges::any_of(deferrable, [&](size_t edge) { return product->is_factor(edge); })) {
      split_product(node, *product, deferrable);
    }
    for (size_t edge = 0; edge < node.num_outputs(); ++edge) {
      if (pass_of(node.next_edge(edge)) == Pass::Weight) lead_to_stand_in(node, edge);
    }
    return Pass::Input;
  }

  void split_product(Node& node, const ProductNode& product, const std::vector<size_t>& deferred) {
    SplitProduct& split = products_.emplace_back(node.getptr(), product, Edges(node.num_outputs()));
    split.product.hold_for(deferred);
    for (const size_t edge : deferred) std::swap(split.weight_edges[edge], node.next_edges()[edge]);
    node.add_pre_hook(std::make_unique<GradientRecorder>(split.gradient));
  }

  void lead_to_stand_in(Node& node, size_t index) {
    Edge& edge = node.next_edges()[index];
    const auto [found, is_new] = stand_ins_.try_emplace(edge);
    if (is_new) {
      found->second = {std::make_shared<StandIn>(edge), 0};
      crossing_.push_back(edge);
    }
    edge = found->second;
    // An in-place operation on a view wraps its own node, whose other operands' edges must agree.
    auto* in_place = dynamic_cast<torch::autograd::CopySlices*>(&node);
    if (in_place != nullptr && in_place->fn && index > 0) in_place->fn->next_edges()[index] = edge;
  }

  const std::vector<at::Tensor>& transient_;
  std::unordered_map<const Node*, Pass> passes_;
  std::deque<SplitProduct> products_;  // hooks point into it
  Edges crossing_;                     // into W's nodes, from those that run only in B
  std::unordered_map<Edge, Edge> stand_ins_;
};

}  // namespace

SplitBackward split_backward(Seeds seeds, const Edges& inputs, const Edges& parameters,
                             const std::vector<at::Tensor>& transient) {
  Edges leaves = inputs;
  leaves.insert(leaves.end(), parameters.begin(), parameters.end());
  GraphSplit split(seeds.edges, inputs, parameters, transient);
  Seeds later;
  std::vector<at::Tensor> found = split.run_input_pass(std::move(seeds), std::move(leaves), later);

  // A parameter's gradient arrives in B if its hooks cannot wait, and otherwise in W.
  std::vector<at::Tensor> early(found.begin() + std::ssize(inputs), found.end());
  found.resize(inputs.size());
  return {std::move(found),
          [later = std::move(later), parameters, early = std::move(early)]() mutable {
            std::vector<at::Tensor> gradients = differentiate(std::move(later), parameters);
            for (size_t index = 0; index < gradients.size(); ++index) {
              if (early[index].defined()) gradients[index] = std::move(early[index]);
            }
            return gradients;
          }};
}

}  // namespace actorpp::modules
