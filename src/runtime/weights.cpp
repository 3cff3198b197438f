#include "runtime/weights.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "spec/transformers_model.hpp"
#include "store/model_folder.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;

std::string untrained_weights(const Startup& startup) {
  const Topology& topology = startup.topology();
  const std::string weights = !topology.model.random_init ? "model.source, " + topology.model.source
                              : startup.own               ? "initial weights"
                                                          : "random weights";
  if (!startup.has_folder()) return weights + ", as output.dir is not set";
  return fmt::format(
      "{}, as nothing has been trained in {}; if the run is elsewhere, name its folder", weights,
      topology.output.dir.string());
}

void use_base(Startup& startup, const fs::path& folder, const Notify& notify) {
  if (startup.topology().model.random_init) {
    const auto& model = startup.model->transformers;
    if (!model) return;
    return startup.setup.assignment.sources.push_back(
        model->initial_weights(startup.topology().train.seed));
  }
  startup.setup.assignment.sources.push_back(
      open_source(startup.topology(), folder, *startup.model, notify));
}

/// Puts it before the base, which is the only source so far, if there is one.
void use_adapter(Startup& startup, const fs::path& folder) {
  auto& sources = startup.setup.assignment.sources;
  const TensorSource* base = sources.empty() ? nullptr : sources.front().get();
  sources.insert(sources.begin(), open_adapter_folder(folder, *startup.model, base));
}

/// Returns what to call the weights.
std::string use_exported_model(const Session& session, Startup& startup) {
  const StoredRun& stored = startup.stored;
  auto& sources = startup.setup.assignment.sources;
  if (const auto whole = stored.whole_model()) {
    sources.push_back(open_model_folder(*whole, *startup.model));
  } else {
    use_base(startup, startup.model_folder, session.notify());
  }
  if (stored.is_adapter() || startup.model->lora) use_adapter(startup, stored.folder);
  return (stored.is_adapter() ? "the adapter " : "the model ") + stored.folder.string();
}

}  // namespace

std::shared_ptr<const TensorSource> open_source(const Topology& topology, const fs::path& folder,
                                                const ModelSpec& model, const Notify& notify) {
  // A folder whose own config disagrees with its weights is refused, as transformers refuses it.
  const bool grows = nlohmann::json::parse(topology.model.config_json).contains("vocab_size");
  return open_model_folder(folder, model, notify, grows);
}

void use_source_weights(const Session& session, Startup& startup) {
  if (startup.own) return startup.setup.assignment.sources.push_back(startup.own_weights);
  use_base(startup, startup.model_folder, session.notify());
  if (const auto& lora = startup.model->lora; lora && !lora->source.empty()) {
    use_adapter(startup, lora->source);
  }
}

CheckpointState use_checkpoint(Startup& startup) {
  const fs::path& folder = startup.stored.folder;
  OpenCheckpoint checkpoint = open_checkpoint(folder, startup.stored.manifest);
  for (const BucketSpec& bucket : startup.model->buckets) {
    for (const ParameterSpec& parameter : bucket.parameters) {
      const bool from_source = checkpoint.state.omits_base && !parameter.in_adapter_file() &&
                               !startup.topology().model.random_init;
      if (from_source || checkpoint.tensors->has(parameter, weight_slot)) continue;
      refuse_path(folder, "has no {}, so it is another model's; change output.dir", parameter.name);
    }
  }
  startup.setup.assignment.sources.push_back(std::move(checkpoint.tensors));
  if (checkpoint.state.omits_base) use_base(startup, startup.base_folder, {});
  return checkpoint.state;
}

std::string use_latest_weights(const Session& session, Startup& startup) {
  const StoredRun& stored = startup.stored;
  startup.setup.supervision.job.start.step = stored.step;
  std::string used;
  session.together([&] {
    if (stored.is_checkpoint) {
      use_checkpoint(startup);
      used = "the checkpoint " + stored.folder.string();
    } else if (stored.folder.empty()) {
      use_source_weights(session, startup);
      used = untrained_weights(startup);
    } else {
      used = use_exported_model(session, startup);
    }
  });
  return used;
}

}  // namespace actorpp
