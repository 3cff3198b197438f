#include "optim/optimizer.hpp"

#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "actorpp/error.hpp"
#include "ops/ops.hpp"
#include "optim/muon.hpp"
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

double weight_decay_of(const Topology::Optimizer& settings, const ParameterSpec& parameter) {
  const bool decays = parameter.shape.size() >= 2 || settings.decay_vectors;
  return parameter.update.weight_decay.value_or(decays ? settings.weight_decay : 0);
}

class OwnOptimizer final : public GroupOptimizer {
 public:
  OwnOptimizer(Topology::Optimizer settings, Optimizer own)
      : settings_(std::move(settings)), own_(std::move(own)) {
    check_optimizer(own_);
  }

  std::vector<std::string_view> state(const BucketSpec& /*bucket*/) const override {
    return {own_.state.begin(), own_.state.end()};
  }

  void update(const protocol::Update& step, std::vector<ShardUpdate> shards) const override {
    const c10::NoGradGuard without_autograd;
    for (ShardUpdate& shard : shards) {
      if (step.gradient_scale != 1) shard.gradient.mul_(step.gradient_scale);
      own_.update({shard.parameter->name, shard.parameter->whole_shape(), shard.weight,
                   shard.gradient, std::move(shard.state),
                   step.lr * shard.parameter->update.lr_scale, step.update,
                   weight_decay_of(settings_, *shard.parameter)});
      shard.gradient.zero_();
      if (shard.rounded.defined()) ops::round_into(shard.rounded, shard.weight);
    }
  }

 private:
  Topology::Optimizer settings_;
  Optimizer own_;
};

/// AdamW, SGD, or the last part of Muon.
class BuiltInOptimizer final : public GroupOptimizer {
 public:
  explicit BuiltInOptimizer(Topology::Optimizer settings) : settings_(std::move(settings)) {}

  std::vector<std::string_view> state(const BucketSpec& bucket) const override {
    if (bucket.uses_muon()) return {momentum_slot};
    if (settings_.algorithm != Topology::Algorithm::Sgd) return {"exp_avg", "exp_avg_sq"};
    if (settings_.momentum != 0) return {momentum_slot};
    return {};
  }

  bool orthogonalizes(const BucketSpec& bucket) const override { return bucket.uses_muon(); }
  bool is_elementwise() const override { return true; }

  // Neighbours with the same rates take one launch.
  void update(const protocol::Update& step, std::vector<ShardUpdate> shards) const override {
    for (auto first = shards.begin(), end = first; first != shards.end(); first = end) {
      int64_t elements = 0;
      const auto continues = [&](const ShardUpdate& next) {
        return next.weight.storage_offset() == first->weight.storage_offset() + elements &&
               rates_of(next) == rates_of(*first);
      };
      for (; end != shards.end() && continues(*end); ++end) elements += end->weight.numel();
      update_from(step, *first, elements);
    }
  }

 private:
  /// The factor on the learning rate, the weight decay, and Muon's factor on its direction.
  std::array<double, 3> rates_of(const ShardUpdate& shard) const {
    const ParameterSpec& parameter = *shard.parameter;
    return {
        parameter.update.lr_scale, weight_decay_of(settings_, parameter),
        parameter.update.muon ? muon_lr_factor(settings_.adjust_lr, parameter.whole_shape()) : 1};
  }

  void update_from(const protocol::Update& step, const ShardUpdate& first, int64_t elements) const {
    const auto all = [&](const at::Tensor& x) {
      return x.defined() ? x.as_strided(elements, 1) : x;
    };
    const auto& [parameter, weight, gradient, state, rounded] = first;
    const auto [lr_scale, decay, muon_factor] = rates_of(first);
    const bool muon = parameter->update.muon;
    const ops::UpdateRule rule{step.lr * lr_scale, decay, muon ? muon_factor : step.gradient_scale};
    if (settings_.algorithm != Topology::Algorithm::Sgd && !muon) {
      return ops::adamw(all(weight), all(gradient), all(state[0]), all(state[1]), rule,
                        {settings_.betas[0], settings_.betas[1], settings_.eps, step.update},
                        all(rounded));
    }
    // Without momentum, SGD's weight decay is the same as Muon's decoupled one.
    const bool plain = muon || state.empty();
    ops::sgd(all(weight), all(gradient), plain ? at::Tensor() : all(state[0]), rule,
             plain ? 0 : settings_.momentum);
    if (rounded.defined()) ops::round_into(all(rounded), all(weight));
  }

  Topology::Optimizer settings_;
};

}  // namespace

std::unique_ptr<GroupOptimizer> make_optimizer(const Topology::Optimizer& settings,
                                               const std::optional<Optimizer>& own) {
  if (own) return std::make_unique<OwnOptimizer>(settings, *own);
  return std::make_unique<BuiltInOptimizer>(settings);
}

}  // namespace actorpp
