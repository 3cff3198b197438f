#include "spec/model_spec.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <stdexcept>

#include "actorpp/error.hpp"
#include "spec/families/family.hpp"
#include "spec/lora.hpp"
#include "spec/parameter_groups.hpp"
#include "spec/transformers_model.hpp"

namespace actorpp {
namespace {

using nlohmann::json;

constexpr int64_t max_parameters = 100'000'000'000'000;

void refuse_unimplemented(Config& config) {
  if (config.has("quantization_config")) {
    const std::string method = config.text("quantization_config.quant_method", "");
    if (method != "fp8" && method != "mxfp4") {
      config.refuse("quantization_config",
                    fmt::format(R"(quantized models are read only as "fp8" or "mxfp4", not "{}"; )"
                                "use the original",
                                excerpt(method)));
    }
    config.erase("quantization_config");  // the weights are dequantized as they load
  }
  for (const char* key : {"per_layer_config", "pruned_heads"}) {
    if (!config.value(key).empty()) config.refuse(key, "blocks that differ are not supported");
  }
  if (config.has("transformers_weights")) {
    config.refuse("transformers_weights",
                  "weights under another name are not read; name them model.safetensors, and "
                  "remove this key");
  }
  if (!config.flag("is_causal", true)) config.refuse("is_causal", "only true is supported");
}

/// An id or a list of them, less those outside the vocabulary; empty if it is neither.
std::optional<std::vector<int64_t>> token_ids(const json& given, int64_t vocabulary) {
  std::vector<int64_t> ids;
  for (const json& id : given) {
    if (!id.is_number_integer()) return std::nullopt;
    if (id >= 0 && id < vocabulary) ids.push_back(id.get<int64_t>());
  }
  return ids;
}

void read_end_tokens(Config& config, const Family& family, const std::filesystem::path& folder,
                     ModelSpec& spec) {
  const std::string key = "eos_token_id";
  const std::string rule = "must be a token id or a list of them";
  const auto default_id = [&](std::optional<int64_t> id) {
    return id && *id < spec.vocab_size ? json(*id) : json();
  };
  config.set_default("bos_token_id", default_id(family.bos_token));
  config.set_default(key, default_id(family.eos_token));
  const auto ids = token_ids(config.value(key), spec.vocab_size);
  if (!ids) config.refuse(key, rule);
  spec.eos_tokens = *ids;

  const std::filesystem::path file = folder / "generation_config.json";
  if (folder.empty() || config.overridden(key) || !std::filesystem::exists(file)) return;
  const auto preferred = token_ids(read_json_object(file)[key], spec.vocab_size);
  if (!preferred) throw InputError(fmt::format("{}: {}: {}", file.string(), key, rule));
  if (preferred->empty() || *preferred == *ids) return;
  spec.eos_tokens = *preferred;
  config.set(key, preferred->size() == 1 ? json(preferred->front()) : json(*preferred));
}

void read_decoder_tokens(Config& config, ModelSpec& spec) {
  const int64_t last = spec.vocab_size - 1;
  spec.decoder_pad_token = config.integer("pad_token_id", 0, 0, last);
  spec.decoder_start_token =
      config.integer("decoder_start_token_id", spec.decoder_pad_token, 0, last);
  config.set("pad_token_id", spec.decoder_pad_token);
  config.set("decoder_start_token_id", spec.decoder_start_token);
}

void resolve_balance(const Topology& topology, Config& config, ModelSpec& spec) {
  using Balance = Topology::Moe::Balance;
  const Balance balance = topology.moe.balance;
  if (balance == Balance::None && topology.moe.coefficient) {
    topology.refuse("moe.coefficient",
                    R"(has no use, as moe.balance is "none"; set that to "sample" or "bias")");
  }
  const auto routed = std::ranges::find_if(spec.layers, &LayerSpec::moe);
  if (routed == spec.layers.end()) {
    if (balance == Balance::None) return;
    topology.refuse("moe.balance",
                    fmt::format(R"(this {} model has no experts; use "none")", spec.family));
  }
  const bool has_bias = routed->moe->router.sigmoid;
  if (balance == Balance::Bias && !has_bias) {
    topology.refuse(
        "moe.balance",
        fmt::format(R"({}'s routers have no "bias" to update; use "sample")", spec.family));
  }
  if (balance == Balance::Bias && topology.model.lora) {
    topology.refuse("moe.balance", R"("bias" changes the model under model.lora, and an adapter )"
                                   R"(cannot store that; use "sample" or "none")");
  }
  if (config.flag("output_router_logits", false) && !has_bias && balance == Balance::None) {
    config.refuse(
        "output_router_logits",
        R"(true asks for the balancing loss; set moe.balance = "sample", or set this key )"
        "to false in [model.config]");
  }
  constexpr double usual = 0.001;
  spec.balance = balance;
  spec.balance_coefficient = topology.moe.coefficient.value_or(
      balance == Balance::Bias ? usual : config.non_negative("router_aux_loss_coef", usual));
}

void force_gradients(ModelSpec& spec) {
  const bool saves_modules = spec.lora && !spec.lora->modules_to_save.empty();
  if (!saves_modules &&
      std::ranges::none_of(spec.optimizer.groups, &Topology::ParameterGroup::frozen))
    return;
  for (const LayerSpec& layer : spec.layers) {
    spec.forces_gradient.push_back(std::ranges::any_of(
        layer.buckets, [&](int bucket) { return spec.buckets[bucket].trainable; }));
  }
  declare_model(spec);
}

/// Makes the config describe the folder that an export writes.
void complete(Config& config, const Family& family, const ModelSpec& spec) {
  config.allow({"_name_or_path", "architectures", "auto_map", "dtype", "task_specific_params",
                "transformers_version"});
  config.allow_flags({"use_cache"});
  config.allow_integers({"bos_token_id", "pad_token_id"});
  if (config.flag("is_encoder_decoder", spec.encoder_decoder) != spec.encoder_decoder) {
    config.refuse("is_encoder_decoder",
                  fmt::format("must be {} for {}", spec.encoder_decoder, family.model_type));
  }
  config.set("architectures", json::array({family.model_class}));
  config.set("tie_word_embeddings", spec.architecture->head().logits.tied);
  config.set("dtype", "float32");
  if (config.has("torch_dtype")) config.set("torch_dtype", "float32");
  config.erase("auto_map");
}

void require_positions(const Topology& topology, const ModelSpec& spec) {
  if (!spec.max_positions || topology.data.seq_len <= *spec.max_positions) return;
  topology.refuse("data.seq_len",
                  fmt::format("{0} is more than the model's {1} positions; use {1} or less",
                              topology.data.seq_len, *spec.max_positions));
}

void describe_transformers_model(const Topology& topology, Config& config,
                                 const std::filesystem::path& folder, bool separate_head,
                                 ModelSpec& spec) {
  if (!transformers_describer()) {
    topology.refuse("model.backend", R"("transformers" needs Python; `python -m actorpp` takes )"
                                     "the same command");
  }
  if (!config.has("model_type")) config.refuse("model_type", "is missing");
  if (config.has("quantization_config")) {
    config.refuse("quantization_config",
                  "transformers' own layers train no quantized model; use the original");
  }
  json given = json::parse(config.dump_as_given());
  if (separate_head) given["tie_word_embeddings"] = read_tied_head(config, false, true);
  transformers_describer()(topology, given.dump(), spec);

  json described = json::parse(spec.config_json);
  spec.family = described["model_type"];
  config.set_default("eos_token_id", described["eos_token_id"]);
  read_end_tokens(config, {}, folder, spec);
  require_positions(topology, spec);
  check_groups(topology, spec);
}

}  // namespace

int64_t elements_of(const std::vector<int64_t>& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

int ModelSpec::blocks() const {
  return static_cast<int>(std::ranges::count(layers, LayerKind::Block, &LayerSpec::kind));
}

int64_t ModelSpec::parameters() const {
  int64_t total = 0;
  for (const BucketSpec& bucket : buckets) total += bucket.is_statistics() ? 0 : bucket.elements;
  return total;
}

int64_t ModelSpec::active_parameters() const {
  int64_t total = parameters();
  for (const BucketSpec& bucket : buckets) {
    if (!bucket.of_experts) continue;
    const RouterSpec& router = layers[bucket.layers.front()].moe->router;
    total -= bucket.elements / router.experts * (router.experts - router.top_k);
  }
  return total;
}

std::vector<const ParameterSpec*> ModelSpec::list_parameters(bool adapters) const {
  std::vector<const ParameterSpec*> chosen;
  for (const BucketSpec& bucket : buckets) {
    const bool stored = transformers || bucket.observed == BucketSpec::Observed::ExpertLoad;
    if (bucket.is_statistics() && !stored) continue;
    for (const ParameterSpec& parameter : bucket.tensors()) {
      if (adapters ? parameter.in_adapter_file() : !parameter.adapter) chosen.push_back(&parameter);
    }
  }
  return chosen;
}

std::vector<int> ModelSpec::piece_bounds(const std::vector<int>& blocks_per_piece) const {
  if (blocks_per_piece.empty() || std::ranges::min(blocks_per_piece) < 0 ||
      std::accumulate(blocks_per_piece.begin(), blocks_per_piece.end(), int64_t{0}) != blocks()) {
    throw std::invalid_argument("the pieces must hold each block once");
  }
  std::vector<int> bounds = {0};
  int next = 1;
  for (const int count : blocks_per_piece) {
    for (int taken = 0; taken < count; ++next) taken += layers[next].kind == LayerKind::Block;
    bounds.push_back(next);
  }
  bounds.back() = static_cast<int>(layers.size());
  return bounds;
}

ModelSpec describe_model(const Topology& topology, const std::filesystem::path& folder,
                         std::optional<bool> separate_head) {
  Config config(topology, folder);
  const std::optional<Family> built_in = find_family(config, topology.model.backend);
  if (topology.model.random_init) separate_head.reset();

  ModelSpec spec{.seq_len = topology.data.seq_len,
                 .precision = topology.train.precision,
                 .fp8 = topology.fp8,
                 .sequences = topology.train.objective == Topology::Objective::Dpo ? 2 : 1,
                 .optimizer = topology.optimizer,
                 .source_dtype = "float32"};
  for (const char* key : {"torch_dtype", "dtype"}) {
    if (config.value(key).is_string()) spec.source_dtype = config.value(key);
  }
  if (!built_in) {
    describe_transformers_model(topology, config, folder, separate_head.value_or(false), spec);
    return spec;
  }
  const Family& family = *built_in;
  spec.family = family.model_type;
  refuse_unimplemented(config);
  spec.architecture = std::make_shared<Architecture>(family.read(config, separate_head));
  declare_model(spec);
  const EmbeddingSpec& embedding = spec.architecture->embedding();
  spec.vocab_size = embedding.vocabulary;
  spec.transposed_linears = spec.layers[1].linears.front()->transposed;
  read_end_tokens(config, family, folder, spec);
  if (spec.encoder_decoder) read_decoder_tokens(config, spec);
  resolve_balance(topology, config, spec);
  complete(config, family, spec);
  config.refuse_unknown_keys();
  spec.config_json = config.dump();

  if (embedding.positions) spec.max_positions = embedding.positions->count;
  require_positions(topology, spec);

  // LoRA's targets are resolved against the declared linears, and then change what they declare.
  spec.lora = resolve_lora(topology, spec, family.lora_targets);
  spec.quantize = topology.model.quantize;
  if (spec.quantize != Topology::Quantize::None && spec.transposed_linears) {
    topology.refuse(
        "model.quantize",
        fmt::format(R"({} stores its linears transposed, across nf4's blocks; use "none", )"
                    R"(and train.precision = "bf16" to halve them)",
                    spec.family));
  }
  if (spec.lora || spec.balance != Topology::Moe::Balance::None) declare_model(spec);
  check_groups(topology, spec);
  force_gradients(spec);
  if (spec.parameters() > max_parameters) {
    config.refuse(
        "model_type",
        fmt::format("these sizes make {:.1e} parameters; the limit is {:.0e}",
                    static_cast<double>(spec.parameters()), static_cast<double>(max_parameters)));
  }
  return spec;
}

}  // namespace actorpp
