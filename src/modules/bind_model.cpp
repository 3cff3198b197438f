#include <ATen/ops/scalar_tensor.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "actorpp/error.hpp"
#include "base/value_names.hpp"
#include "modules/bind.hpp"
#include "modules/hash.hpp"
#include "modules/initial_weights.hpp"
#include "modules/inventory.hpp"
#include "modules/layers.hpp"
#include "modules/probe.hpp"
#include "modules/seeded_draws.hpp"
#include "spec/parameter_groups.hpp"

namespace actorpp {
namespace {

using namespace modules;

constexpr int64_t example_samples = 2;  // BatchNorm refuses one

void refuse_built_in_features(const Topology& topology) {
  const auto refuse_if = [&](bool given, const std::string& key, std::string_view remedy) {
    if (given) topology.refuse(key, fmt::format("is only for the built-in models; {}", remedy));
  };
  refuse_if(!topology.model.source.empty(), "model.source", "give weights in Model::weights");
  refuse_if(topology.model.config_json != "{}", "model.config", "remove it");
  refuse_if(topology.model.lora.has_value(), "model.lora", "freeze parameters in your modules");
  refuse_if(topology.data.random || !topology.data.train.empty(), "data.train", "use Data::train");
  refuse_if(!topology.data.eval.empty(), "data.eval", "use Data::eval");
  refuse_if(topology.data.pack, "data.pack", "pack the samples of Data::train");
  refuse_if(topology.train.objective != Topology::Objective::Sft, "train.objective",
            "use Model::loss");
  if (topology.train.precision == Topology::Precision::Fp8) {
    topology.refuse("train.precision",
                    R"("fp8" is only for the built-in models; use "bf16", "fp16" or "fp32")");
  }
  refuse_if(topology.fp8.communication, "fp8.communication", "remove it");
  refuse_if(topology.parallel.tensor > 1, "parallel.tensor", "use stages, replicas or zero");
  refuse_if(topology.parallel.sequence > 1, "parallel.sequence", "use stages, replicas or zero");
  refuse_if(topology.parallel.sequence_mode != Topology::SequenceMode::None,
            "parallel.sequence_mode", "remove it");
}

void require_complete(const Model& model) {
  if (model.layers.empty()) throw InputError("Model::layers: is empty; add a layer");
  if (!model.loss) throw InputError("Model::loss: is empty; set it");
  Names names;
  for (const Layer& layer : model.layers) {
    if (layer.name().empty()) throw InputError("Model::layers: a name is empty; give it one");
    if (names.insert(layer.name()).second) continue;
    throw InputError(fmt::format("Model::layers: two are named \"{}\"; rename one", layer.name()));
  }
}

Values example_of(const Model& model, Topology topology, const Data& data) {
  topology.data.shuffle = false;
  const DataUse use = data.train.size() > 0 ? DataUse::Train : DataUse::Eval;
  const auto samples = bind_data(model, topology, data, use);
  if (!samples) return {};
  Values values = samples->microbatch({0, example_samples});
  values.set(value_names::loss_scale, at::scalar_tensor(1, at::kDouble));
  return values;
}

/// An estimate where the number of replicas or chunks is still to be chosen.
int64_t microbatch_samples(const Topology& topology) {
  if (topology.pipeline.microbatch_size) return *topology.pipeline.microbatch_size;
  const int64_t microbatches = int64_t{topology.parallel.replicas.value_or(1)} *
                               topology.pipeline.chunks.value_or(4 * topology.pipeline.stages);
  return std::max<int64_t>(1, topology.train.batch_size / microbatches);
}

/// What is learned from making each layer once, and from passing the example through it.
class Survey {
 public:
  Survey(const Model& model, const Topology& topology, const Data& data)
      : seed_(topology.train.seed),
        resharded_(topology.parallel.zero == 3 || topology.parallel.offload.parameters > 0),
        microbatch_samples_(microbatch_samples(topology)),
        example_(example_of(model, topology, data)) {
    spec.family = "modules";
    spec.precision = topology.train.precision;
    spec.optimizer = topology.optimizer;
    const auto pass_on = [](const Values& inputs) { return ForwardResult{inputs}; };
    add_layer("input", LayerKind::Embedding, pass_example({pass_on}));
    for (const Layer& layer : model.layers) survey(layer);
    const auto loss = make_loss_layer(model, spec.precision);
    const auto score = [&](const Values& inputs) { return loss->forward(inputs, {}); };
    add_layer("loss", LayerKind::Head, pass_example({score}));

    inventory.lay_out(model.tied, spec);
    if (spec.parameters() == 0) {
      throw InputError("Model::layers: none has a parameter; register the modules' submodules");
    }
    check_groups(topology, spec);
    const bool scored = !example_.empty() && example_.at(value_names::scored).item<int64_t>() > 0;
    if (scored && !differentiable_ && std::ranges::any_of(spec.buckets, &BucketSpec::trainable)) {
      throw InputError("Model::loss: depends on no trained parameter; look for a detached value");
    }
    for (const Layer& layer : model.layers) config_["layers"].push_back(layer.name());
    config_["model_type"] = spec.family;
    config_["tied"] = model.tied;
    spec.config_json = config_.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
    for (const auto& [name, tensor] : model.weights) {
      if (tensor.defined()) hash = hashed(hashed(hash, name), tensor);
    }
    hash = hashed(hash, spec.config_json);
  }

  ModelSpec spec;
  Inventory inventory;
  std::vector<std::optional<Names>> overwritten;  // by the user's layers
  uint64_t hash = 0;

 private:
  void survey(const Layer& layer) {
    const std::vector<ModuleTensor> left = make_and_probe(layer);
    // A tensor that the user still holds cannot be rebound to a bucket: it would lose its storage.
    for (const ModuleTensor& held : left) {
      if (held.tensor.use_count() == 1) continue;
      throw InputError(fmt::format(
          "{}: outlives its module, and each worker needs its own; make a new module each time, "
          "and use Model::weights to start from a tensor, or Model::tied to share one",
          held.names.front()));
    }
  }

  std::vector<ModuleTensor> make_and_probe(const Layer& layer) {
    const MadeLayer made(layer, seed_);
    std::vector<std::string> shapes;
    LayerLoad estimate;
    for (const ModuleTensor& held : made.tensors()) {
      inventory.add(held, static_cast<int>(spec.layers.size()));
      shapes.push_back(fmt::format("{} {}", held.names.front(), held.tensor.sizes().vec()));
      hash = hashed(hashed(hash, held.tensor), held.tensor.requires_grad() ? "trained" : "kept");
      if (held.buffer) continue;
      const double flops = 2.0 * held.tensor.numel();
      estimate.forward_flops += flops;
      estimate.backward_input_flops += flops;
      if (held.tensor.requires_grad()) estimate.backward_weight_flops += flops;
    }
    config_["layer " + layer.name()] = shapes;

    std::optional<Names>& names = overwritten.emplace_back();
    add_layer(layer.name(), LayerKind::Block,
              example_.empty() ? estimate : probe(layer, made, names));
    // Another language counts its own references.
    return made.has_torch_module() ? made.tensors() : std::vector<ModuleTensor>();
  }

  LayerLoad probe(const Layer& layer, const MadeLayer& made, std::optional<Names>& names) {
    Traced traced = traced_layer(layer, made, spec.precision);
    if (resharded_) traced.state_lasts = false;
    // The tensors get their fp32 values back, since the user may turn out to hold one.
    std::vector<std::pair<at::Tensor, at::Tensor>> rounded;
    const auto restore = c10::make_scope_exit([&] {
      for (const auto& [tensor, values] : rounded) tensor.set_data(values);
    });
    std::vector<at::Tensor> gradients;
    const auto collect = [&](const at::Tensor& gradient) { gradients.push_back(gradient); };
    for (const ModuleTensor& held : made.tensors()) {
      if (!held.stays_fp32) {
        rounded.emplace_back(held.tensor, held.tensor.variable_data());
        held.tensor.set_data(rounded.back().second.to(traced.activation_type));
      }
      if (!held.buffer && held.tensor.requires_grad())
        traced.trained.push_back({held.tensor, collect});
    }

    traced.run(example_, Mode::Train, &names.emplace());
    traced.overwritten = names;  // so that needless copies do not count as its memory
    const auto forward = [&](const Values& inputs) { return traced.run(inputs, Mode::Train); };
    return pass_example({forward, traced.state, &gradients});
  }

  LayerLoad pass_example(const ProbedLayer& layer) {
    if (example_.empty()) return {};
    ProbeResult probed = probe_layer(layer, example_, example_samples);
    example_ = std::move(probed.outputs);
    differentiable_ = probed.differentiable;
    probed.load.queued_bytes += probed.queued_gradient_bytes / microbatch_samples_;
    return probed.load;
  }

  void add_layer(const std::string& name, LayerKind kind, const LayerLoad& load) {
    spec.layers.push_back({name, kind, {}, load, static_cast<int>(spec.layers.size())});
    hash = hashed(hash, fmt::format("{} {} {} {} {} {}", load.forward_flops,
                                    load.backward_input_flops, load.backward_weight_flops,
                                    load.saved_bytes, load.queued_bytes, load.output_bytes));
  }

  uint64_t seed_;
  bool resharded_;
  int64_t microbatch_samples_;
  Values example_;  // as the last layer left it
  bool differentiable_ = false;
  nlohmann::json config_;
};

Survey survey_of(const Model& model, const Topology& topology, const Data& data) {
  try {
    const c10::InferenceMode with_autograd(false);
    const SeededDraws draws(topology.train.seed);
    return {model, topology, data};
  } catch (const RunError& error) {
    throw InputError(error.what());
  }
}

}  // namespace

BoundModel bind_model(const Model& model, const Topology& topology, const Data& data) {
  refuse_built_in_features(topology);
  require_complete(model);
  Survey survey = survey_of(model, topology, data);

  const uint64_t seed = topology.train.seed;
  const auto kept = std::make_shared<const Model>(model);
  const auto weights = std::make_shared<InitialWeights>(kept, std::move(survey.inventory), seed);
  const auto factory = [kept, weights, seed, overwritten = std::move(survey.overwritten)](
                           const ModelSpec& spec, int index,
                           const std::vector<BucketView>& buckets) {
    weights->release();
    return make_bound_layer(*kept, seed, overwritten, spec, index, buckets);
  };
  return {std::move(survey.spec), factory, weights, fmt::format("{:016x}", survey.hash)};
}

}  // namespace actorpp
