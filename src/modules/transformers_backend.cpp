// A CausalLm in the engine's terms.
#include "actorpp/transformers_backend.hpp"

#include <fmt/format.h>

#include <utility>

#include "modules/inventory.hpp"
#include "modules/layers.hpp"
#include "modules/token_layers.hpp"
#include "spec/precision.hpp"
#include "spec/transformers_model.hpp"
#include "store/tensor_source.hpp"

namespace actorpp {
namespace {

void refuse_native_features(const Topology& topology) {
  const auto refuse_if = [&](bool given, const std::string& key, std::string_view remedy) {
    if (!given) return;
    topology.refuse(key, fmt::format("is only for the built-in families, and this model runs on "
                                     "transformers' own layers; {}",
                                     remedy));
  };
  refuse_if(topology.model.lora.has_value(), "model.lora",
            "freeze parameters with [[optimizer.groups]]");
  refuse_if(topology.data.pack, "data.pack", "remove it");
  refuse_if(topology.train.objective != Topology::Objective::Sft, "train.objective",
            R"(use "sft")");
  refuse_if(topology.train.precision == Topology::Precision::Fp8, "train.precision",
            R"(use "bf16" in place of "fp8")");
  refuse_if(topology.fp8.communication, "fp8.communication", "remove it");
  refuse_if(topology.moe.balance != Topology::Moe::Balance::None, "moe.balance", R"(use "none")");
  refuse_if(topology.moe.coefficient.has_value(), "moe.coefficient", "remove it");
  const std::string_view other_axes = "use stages, replicas or zero";
  refuse_if(topology.parallel.tensor > 1, "parallel.tensor", other_axes);
  refuse_if(topology.parallel.sequence > 1, "parallel.sequence", other_axes);
  refuse_if(topology.parallel.expert > 1, "parallel.expert", other_axes);
}

class WholeTensors final : public TensorSource {
 public:
  explicit WholeTensors(CausalLm::Weights weights) : weights_(std::move(weights)) {}

  bool has(const ParameterSpec& /*parameter*/, std::string_view slot) const override {
    return slot == weight_slot;
  }
  void read(const ParameterSpec& parameter, std::string_view /*slot*/, int64_t first,
            const at::Tensor& into) const override {
    const at::Tensor whole = weights_(parameter.name);
    if (!whole.is_floating_point()) modules::require_storable(parameter.name, whole, true);
    into.copy_(whole.flatten().narrow(0, first, into.numel()));
  }

 private:
  CausalLm::Weights weights_;
};

class BoundCausalLm final : public TransformersModel {
 public:
  explicit BoundCausalLm(CausalLm model) : model_(std::move(model)) {}

  std::unique_ptr<LayerInstance> make_layer(const ModelSpec& spec, int index,
                                            const std::vector<BucketView>& buckets) const override {
    const CausalLm::Part& part = model_.parts[index];
    auto layer = modules::make_module_layer(
        part.layer, {part.layer, 0, ""},
        part.writes_inputs ? std::nullopt : std::optional(modules::Names()), spec, index, buckets);
    const LayerKind kind = spec.layers[index].kind;
    if (kind == LayerKind::Embedding) return modules::with_padded_tokens(std::move(layer));
    if (kind == LayerKind::Head) return modules::with_cross_entropy(std::move(layer));
    return layer;
  }
  std::shared_ptr<const TensorSource> initial_weights(uint64_t seed) const override {
    return std::make_shared<WholeTensors>(model_.initialize(seed));
  }
  std::shared_ptr<const TensorSource> open_weights(const std::vector<std::filesystem::path>& files,
                                                   const Notify& notify) const override {
    return std::make_shared<WholeTensors>(
        model_.open(files, notify ? notify : [](const std::string&) {}));
  }
  const std::function<Tensors(const Tensors&)>& publisher() const override {
    return model_.publish;
  }

 private:
  CausalLm model_;
};

/// An estimate: B and W each repeat the forward's products, and W keeps half of what F saved.
LayerLoad load_of(const CausalLm::Part& part, const ModelSpec& spec) {
  const auto in_precision = [&](int64_t bytes) { return bytes / 4 * activation_bytes(spec); };
  return {.forward_flops = part.forward_flops,
          .backward_input_flops = part.forward_flops,
          .backward_weight_flops = part.forward_flops,
          .saved_bytes = in_precision(part.saved_bytes),
          .queued_bytes = in_precision(part.saved_bytes) / 2,
          .output_bytes = in_precision(part.output_bytes),
          .sent_bytes = in_precision(part.output_bytes)};
}

void describe_causal_lm(CausalLm model, ModelSpec& spec) {
  spec.config_json = model.config_json;
  spec.vocab_size = model.vocab_size;
  spec.max_positions = model.max_positions;
  modules::Inventory inventory;
  for (const CausalLm::Part& part : model.parts) {
    const auto index = static_cast<int>(spec.layers.size());
    spec.layers.push_back(
        {part.layer.name(), LayerKind::Block, {}, load_of(part, spec), part.twin});
    const modules::MadeLayer made(part.layer, 0, "");
    for (const modules::ModuleTensor& held : made.tensors()) inventory.add_or_share(held, index);
  }
  spec.layers.front().kind = LayerKind::Embedding;
  spec.layers.back().kind = LayerKind::Head;
  inventory.lay_out({}, spec);
  spec.transformers = std::make_shared<const BoundCausalLm>(std::move(model));
}

}  // namespace

void use_transformers_backend(TransformersBackend backend) {
  transformers_describer() = [backend = std::move(backend)](const Topology& topology,
                                                            const std::string& config_json,
                                                            ModelSpec& spec) {
    refuse_native_features(topology);
    describe_causal_lm(backend(topology, config_json), spec);
  };
}

}  // namespace actorpp
