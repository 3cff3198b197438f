#include "modules/layers.hpp"

#include <ATen/ops/full_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "actorpp/error.hpp"
#include "base/value_names.hpp"
#include "modules/buffers.hpp"
#include "modules/parameters.hpp"
#include "modules/seeded_draws.hpp"
#include "nn/weights.hpp"
#include "ops/activation_type.hpp"
#include "ops/ops.hpp"

namespace actorpp::modules {
namespace {

namespace names = value_names;

std::string users(std::string_view name) { return fmt::format("{}{}", user_prefix, name); }

/// The RNG seed of one layer and microbatch. Recomputing, resuming or moving the layer keeps it.
uint64_t draws_key(const Traced& traced, const Values& inputs, const Context& context) {
  return ops::random_key({ops::random_key(context.seed, traced.title),
                          static_cast<uint64_t>(context.step),
                          static_cast<uint64_t>(inputs.at(names::samples)[0].item<int64_t>())});
}

/// Passes the batch through, since the planner expects a first layer that is not a block.
class InputLayer final : public LayerInstance {
 public:
  ForwardResult forward(const Values& inputs, const Context& /*context*/) const override {
    return {inputs};
  }
};

class ModuleLayer final : public LayerInstance {
 public:
  ModuleLayer(const Layer& layer, MadeLayer made, std::optional<Names> overwritten,
              const ModelSpec& spec, int index, const std::vector<BucketView>& buckets)
      : made_(std::move(made)), traced_(traced_layer(layer, made_, spec.precision)) {
    traced_.overwritten = std::move(overwritten);
    const nn::LayerWeights weights(spec, index, buckets);
    for (const ModuleTensor& held : made_.tensors()) {
      const nn::Weight view = weights.find(held.names.front());
      if (!view.value.defined() || view.value.sizes() != held.tensor.sizes()) {
        throw InputError(fmt::format(
            "{}: its layer was made with other tensors before; make the same module each time",
            held.names.front()));
      }
      if (held.buffer) {
        buffers_.add(held.names.front(), held.tensor, view.value, view.gradient);
        continue;
      }
      if (!view.gradient.defined()) held.tensor.requires_grad_(false);  // a group may freeze it
      parameters_.add(held, view);
      if (view.resharded) traced_.state_lasts = false;
      if (!view.gradient.defined()) continue;
      traced_.trained.push_back(
          {held.tensor, [sum = view.gradient](const at::Tensor& gradient) { sum.add_(gradient); }});
    }
  }

  ForwardResult forward(const Values& inputs, const Context& context) const override {
    parameters_.refresh();
    made_.set_training(context.mode == Mode::Train);
    const SeededDraws draws(draws_key(traced_, inputs, context));
    return buffers_.during(inputs, context, [&] { return traced_.run(inputs, context.mode); });
  }

 private:
  mutable MadeLayer made_;
  Traced traced_;
  mutable Parameters parameters_;
  mutable Buffers buffers_;
};

/// `values`, with those of the 16-bit `type` in fp32.
Values widened(const Values& values, at::ScalarType type) {
  Values wide;
  for (const auto& [name, tensor, carries_gradient] : values) {
    wide.set(name, tensor.scalar_type() == type ? tensor.to(at::kFloat) : tensor);
  }
  return wide;
}

/// It is computed in fp32, whatever the precision.
Traced traced_scalar(std::string_view name, std::function<at::Tensor(const Values&)> function,
                     Topology::Precision precision) {
  const auto forward = [name, precision, function = std::move(function)](Values& values) {
    const at::Tensor scalar = function(widened(values, ops::activation_type(precision)));
    if (!scalar.defined()) throw RunError("gave an undefined tensor");
    if (scalar.numel() != 1) {
      throw RunError(
          fmt::format("gave a tensor of shape {}; reduce it to one number", scalar.sizes().vec()));
    }
    values = {};
    values.set(name, scalar.reshape({}));
  };
  return {.title = fmt::format("Model::{}", name), .forward = forward};
}

constexpr int64_t uncounted = -1;  // a negative count of right answers gives no accuracy

class LossLayer final : public LayerInstance {
 public:
  LossLayer(const Model& model, Topology::Precision precision)
      : loss_(traced_scalar(names::loss, model.loss, precision)) {
    if (model.correct) correct_ = traced_scalar(names::correct, model.correct, precision);
  }

  ForwardResult forward(const Values& inputs, const Context& context) const override {
    ForwardResult result;
    result.outputs.set(names::scored, inputs.at(names::scored));
    result.outputs.set(names::loss, at::scalar_tensor(0, at::kDouble));
    result.outputs.set(names::correct, at::scalar_tensor(correct_ ? 0 : uncounted, at::kLong));
    const auto scored = inputs.at(names::scored).item<double>();
    if (scored == 0) return result;  // a mean over nothing is NaN

    const SeededDraws draws(draws_key(loss_, inputs, context));
    ForwardResult traced = loss_.run(inputs, context.mode);
    const at::Tensor mean = traced.outputs.at(users(names::loss));
    result.outputs.set(names::loss, mean.to(at::kDouble).mul(scored));
    if (traced.backward) {
      const double weight = scored * inputs.at(names::loss_scale).item<double>();
      Values seed;
      seed.set(users(names::loss), at::full_like(mean, weight));
      result.backward = make_backward([seed, graph = std::move(traced.backward)](
                                          const Values& /*gradients*/, WeightWork* deferred) {
        return graph->run(seed, deferred);
      });
    }
    if (correct_ && context.mode == Mode::Evaluate) {
      result.outputs.set(names::correct,
                         correct_->run(inputs, context.mode).outputs.at(users(names::correct)));
    }
    return result;
  }

 private:
  Traced loss_;
  std::optional<Traced> correct_;
};

}  // namespace

Traced traced_layer(const Layer& layer, const MadeLayer& made, Topology::Precision precision) {
  Traced traced{.title = fmt::format("layer \"{}\"", layer.name()),
                .forward = made.forward(),
                .activation_type = ops::activation_type(precision)};
  for (const ModuleTensor& held : made.tensors()) {
    traced.state.push_back(held.tensor);
    if (held.buffer) traced.state_lasts = false;  // a later microbatch's forward may change it
  }
  return traced;
}

std::unique_ptr<LayerInstance> make_module_layer(const Layer& layer, MadeLayer made,
                                                 std::optional<Names> overwritten,
                                                 const ModelSpec& spec, int index,
                                                 const std::vector<BucketView>& buckets) {
  return std::make_unique<ModuleLayer>(layer, std::move(made), std::move(overwritten), spec, index,
                                       buckets);
}

std::unique_ptr<LayerInstance> make_bound_layer(
    const Model& model, uint64_t seed, const std::vector<std::optional<Names>>& overwritten,
    const ModelSpec& spec, int index, const std::vector<BucketView>& buckets) {
  if (spec.layers[index].kind == LayerKind::Embedding) return std::make_unique<InputLayer>();
  if (spec.layers[index].kind == LayerKind::Head) return make_loss_layer(model, spec.precision);
  const Layer& layer = model.layers[index - 1];
  return make_module_layer(layer, {layer, seed}, overwritten[index - 1], spec, index, buckets);
}

std::unique_ptr<LayerInstance> make_loss_layer(const Model& model, Topology::Precision precision) {
  return std::make_unique<LossLayer>(model, precision);
}

}  // namespace actorpp::modules
