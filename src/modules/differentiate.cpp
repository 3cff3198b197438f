#include "modules/differentiate.hpp"

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

#include <memory>

#include "modules/own_kernels.hpp"
#include "modules/seeded_draws.hpp"

namespace actorpp::modules {
namespace {

/// Gives its gradients away, where autograd's own root would hold them until the backward's end.
class SeedsNode final : public torch::autograd::Node {
 public:
  SeedsNode(Seeds seeds, const at::Tensor& trigger)
      : Node(std::move(seeds.edges)), gradients_(std::move(seeds.gradients)) {
    add_input_metadata(trigger);
    // Autograd takes a node's stream from its inputs.
    for (const at::Tensor& gradient : gradients_) add_input_metadata(gradient);
  }

  std::string name() const override { return "the outputs' gradients"; }

 private:
  std::vector<at::Tensor> apply(std::vector<at::Tensor>&& /*trigger*/) override {
    return std::move(gradients_);
  }

  std::vector<at::Tensor> gradients_;
};

}  // namespace

std::vector<at::Tensor> differentiate(Seeds seeds, const Edges& wanted) {
  if (seeds.edges.empty() || wanted.empty()) return std::vector<at::Tensor>(wanted.size());
  // Autograd has one thread for each GPU, which would serialize the workers that share a GPU.
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const auto restore = c10::make_scope_exit([&state, before = state.get_multithreading_enabled()] {
    state.set_multithreading_enabled(before);
  });
  state.set_multithreading_enabled(false);

  const OwnKernels kernels;
  const RefusedRedraws redraws;
  const at::Tensor trigger = at::empty({0}, at::kFloat);
  const torch::autograd::Edge root(std::make_shared<SeedsNode>(std::move(seeds), trigger), 0);
  return torch::autograd::Engine::get_default_engine().execute(
      {root}, {trigger}, /*keep_graph=*/false, /*create_graph=*/false, /*accumulate_grad=*/false,
      wanted);
}

}  // namespace actorpp::modules
