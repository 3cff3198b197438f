#include "optim/optimizer.hpp"

#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "actorpp/error.hpp"
#include "ops/ops.hpp"
#include "store/tensor_source.hpp"

namespace actorpp {
namespace {

void check_optimizer(const Optimizer& optimizer) {
  if (!optimizer.update) throw InputError("Optimizer::update is empty; give it a function");
  constexpr std::string_view allowed =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  for (const std::string& name : optimizer.state) {
    if (name.empty() || name.find_first_not_of(allowed) != std::string::npos ||
        name == weight_slot || name == gradient_slot ||
        std::ranges::count(optimizer.state, name) > 1) {
      throw InputError(fmt::format(
          R"(Optimizer::state: "{}" cannot name a tensor; give each its own name of letters, )"
          R"(digits and _, other than "{}" and "{}")",
          name, weight_slot, gradient_slot));
    }
  }
}

class OwnOptimizer final : public GroupOptimizer {
 public:
  explicit OwnOptimizer(Optimizer own) : own_(std::move(own)) { check_optimizer(own_); }

  std::vector<std::string_view> state() const override {
    return {own_.state.begin(), own_.state.end()};
  }

  void update(const protocol::Update& step, std::vector<ShardUpdate> shards) const override {
    const c10::NoGradGuard without_autograd;
    for (ShardUpdate& shard : shards) {
      if (step.gradient_scale != 1) shard.gradient.mul_(step.gradient_scale);
      own_.update({shard.parameter->name, shard.parameter->whole_shape(), shard.weight,
                   shard.gradient, std::move(shard.state), step.lr, step.update});
      shard.gradient.zero_();
      if (shard.rounded.defined()) ops::round_into(shard.rounded, shard.weight);
    }
  }

 private:
  Optimizer own_;
};

/// AdamW or SGD.
class BuiltInOptimizer final : public GroupOptimizer {
 public:
  explicit BuiltInOptimizer(const Topology::Optimizer& settings) : settings_(settings) {}

  std::vector<std::string_view> state() const override {
    if (settings_.algorithm == Topology::Algorithm::AdamW) return {"exp_avg", "exp_avg_sq"};
    if (settings_.momentum != 0) return {"momentum_buffer"};
    return {};
  }

  // Neighbours with the same weight decay take one launch.
  void update(const protocol::Update& step, std::vector<ShardUpdate> shards) const override {
    for (auto first = shards.begin(), end = first; first != shards.end(); first = end) {
      int64_t elements = 0;
      const auto continues = [&](const ShardUpdate& next) {
        return next.weight.storage_offset() == first->weight.storage_offset() + elements &&
               weight_decay(next) == weight_decay(*first);
      };
      for (; end != shards.end() && continues(*end); ++end) elements += end->weight.numel();
      update_from(step, *first, elements);
    }
  }

 private:
  double weight_decay(const ShardUpdate& shard) const {
    const bool decays = shard.parameter->shape.size() >= 2 || settings_.decay_vectors;
    return decays ? settings_.weight_decay : 0;
  }

  void update_from(const protocol::Update& step, const ShardUpdate& first, int64_t elements) const {
    const auto all = [&](const at::Tensor& x) {
      return x.defined() ? x.as_strided(elements, 1) : x;
    };
    const auto& [parameter, weight, gradient, state, rounded] = first;
    const ops::UpdateRule rule{step.lr, weight_decay(first), step.gradient_scale};
    if (settings_.algorithm == Topology::Algorithm::AdamW) {
      return ops::adamw(all(weight), all(gradient), all(state[0]), all(state[1]), rule,
                        {settings_.betas[0], settings_.betas[1], settings_.eps, step.update},
                        all(rounded));
    }
    ops::sgd(all(weight), all(gradient), state.empty() ? at::Tensor() : all(state[0]), rule,
             settings_.momentum);
    if (rounded.defined()) ops::round_into(all(rounded), all(weight));
  }

  Topology::Optimizer settings_;
};

}  // namespace

std::unique_ptr<GroupOptimizer> make_optimizer(const Topology::Optimizer& settings,
                                               const std::optional<Optimizer>& own) {
  if (own) return std::make_unique<OwnOptimizer>(*own);
  return std::make_unique<BuiltInOptimizer>(settings);
}

}  // namespace actorpp
