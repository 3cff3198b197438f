#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "actorpp/error.hpp"
#include "commands/study.hpp"
#include "data/hub.hpp"
#include "dsl/toml_text.hpp"
#include "runtime/recorded_run.hpp"
#include "runtime/run_inputs.hpp"
#include "runtime/weights.hpp"
#include "spec/architecture.hpp"
#include "spec/lora.hpp"
#include "store/checkpoint.hpp"
#include "store/lora_merge.hpp"
#include "store/model_folder.hpp"
#include "store/starting_weights.hpp"

namespace actorpp::commands {
namespace {

namespace fs = std::filesystem;

struct Trained {
  Notify notify;
  StoredRun stored;
  Topology topology;
  ModelSpec model;
  ExportSources sources;
  std::shared_ptr<const TensorSource> weights;  // those that were trained
};

Topology::Dtype dtype_named(const std::string& name) {
  try {
    return Topology::parse("", {}, {"output.dtype=" + dsl::toml_text(name)}).output.dtype;
  } catch (const InputError& error) {
    const std::string text = error.what();
    throw InputError("--dtype: " + text.substr(text.find("must be")));
  }
}

ModelSpec describe_config(Topology topology, const std::string& config_json) {
  topology.model.config_json = config_json;
  return describe_model(topology, {});
}

/// The folder with the config of an exported model, or of an adapter's base.
fs::path find_whole_model(Trained& trained, Fetch what) {
  if (const auto whole = trained.stored.whole_model()) return *whole;
  return fetch_base(trained.topology, trained.stored, what, trained.notify);
}

void open_exported(Trained& trained, bool merges) {
  const StoredRun& stored = trained.stored;
  const Topology& topology = trained.topology;
  const bool has_base = stored.whole_model() || !topology.model.random_init;
  if (merges && !has_base) {
    throw InputError(fmt::format(
        "{}: the adapter's base model was random, and only a checkpoint keeps such a one. Train "
        "with checkpoint.every above 0",
        stored.folder.string()));
  }
  fs::path whole = find_whole_model(trained, merges ? Fetch::Everything : Fetch::Config);
  trained.model = describe_model(topology, whole, has_separate_head(whole));
  trained.sources = RunInputs(topology, trained.model, {}, stored, false, trained.notify)
                        .export_sources(topology, trained.model);
  if (!stored.is_adapter()) {
    trained.weights = open_model_folder(whole, trained.model, trained.notify);
    return;
  }
  trained.sources.inputs.own_base &= has_base;
  if (merges || trained.sources.inputs.own_base) {
    whole = find_whole_model(trained, Fetch::Everything);
    trained.sources.frozen = open_source(topology, whole, trained.model, trained.notify);
  }
  trained.weights = open_adapter_folder(stored.folder, trained.model, trained.sources.frozen.get());
}

void open_saved(Trained& trained, bool merges) {
  const StoredRun& stored = trained.stored;
  Topology& topology = trained.topology;
  trained.model = describe_config(topology, stored.config_json);
  const bool needs_source = stored.omits_base && (merges || stored.inputs.own_base);
  const fs::path source =
      needs_source ? fetch_base(topology, stored, Fetch::Everything, trained.notify) : "";
  trained.sources = RunInputs(topology, trained.model, {}, stored, false, trained.notify)
                        .export_sources(topology, trained.model);
  trained.weights = trained.sources.frozen = open_checkpoint(stored.folder).tensors;
  if (needs_source)
    trained.sources.frozen =
        first_of({trained.weights, open_source(topology, source, trained.model, {})});
}

Trained find_trained(const ExportOptions& options, const Notify& notify) {
  Trained trained{notify, require_stored_run(options.checkpoint, notify)};
  const StoredRun& stored = trained.stored;
  trained.topology = topology_of(stored);
  if (options.dtype) {
    trained.topology.output.dtype = dtype_named(*options.dtype);
    trained.topology.origins["output.dtype"] = "--dtype";
  }
  if (!options.base.empty()) {
    if (!trained.topology.model.lora || stored.inputs.base_identity == 0) {
      throw InputError(
          fmt::format("--base: {} is no adapter that was trained on a folder; leave the option out",
                      stored.folder.string()));
    }
    trained.topology.model.source = fs::absolute(options.base).lexically_normal();
    trained.topology.origins["model.source"] = "--base";
  }
  (stored.is_checkpoint ? open_saved : open_exported)(trained, options.merge_lora);
  trained.sources.inputs.revision = stored.inputs.revision;
  return trained;
}

void merge(Trained& trained) {
  if (!trained.model.lora) {
    throw InputError(fmt::format("{}: it was trained without LoRA. Leave out --merge-lora",
                                 trained.stored.folder.string()));
  }
  auto config = nlohmann::json::parse(trained.model.config_json);
  double head_scale = 1;
  // A head with an adapter merged in is no longer the embedding.
  if (adapts(*trained.model.lora, "lm_head")) {
    config["tie_word_embeddings"] = false;
    // transformers 4 scales a T5's output only for a tied head, so the scale goes into the weight.
    head_scale = trained.model.architecture->head().input_scale;
    if (head_scale != 1) config["scale_decoder_outputs"] = false;
  }
  trained.weights =
      merge_adapters(trained.model, trained.sources.frozen, trained.weights, head_scale);
  trained.topology.model.lora.reset();
  trained.topology.model.quantize = Topology::Quantize::None;
  trained.topology.optimizer.groups.clear();
  trained.sources.inputs.own_base = trained.sources.inputs.nf4 = false;
  trained.model = describe_config(trained.topology, config.dump());
}

}  // namespace

void export_weights(const ExportOptions& options, const Output& output) {
  const fs::path& to = options.out;
  require_empty_folder(to);
  Trained trained = find_trained(options, warnings_of(output));
  if (options.merge_lora) merge(trained);
  export_model(to, trained.model, *trained.weights, trained.sources, trained.stored.step);
  output.stream << fmt::format("exported {} to {}, as {}\n", trained.stored.folder.string(),
                               to.string(),
                               !trained.model.lora               ? "a Hugging Face model"
                               : trained.sources.inputs.own_base ? "a PEFT adapter, with its base"
                                                                 : "a PEFT adapter");
}

}  // namespace actorpp::commands
