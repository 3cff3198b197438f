#include "runtime/resume.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "actorpp/error.hpp"
#include "dsl/settings.hpp"
#include "runtime/recorded_run.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;

// Config keys that describe a file, and not the model in it.
nlohmann::json essence_of(const std::string& config_json) {
  nlohmann::json config = nlohmann::json::parse(config_json);
  for (const char* key : {"transformers_version", "_name_or_path"}) config.erase(key);
  return config;
}

[[noreturn]] void refuse_other_model(const fs::path& where, const std::string& key,
                                     const std::string& there, const std::string& here) {
  throw InputError(
      fmt::format("{}: holds another model's run ({} is {} there, and {} here); set output.dir "
                  "to a new folder",
                  where.string(), key, there, here));
}

/// Data files may move or be named another way, as long as the samples stay the same.
bool changes_the_run(const std::string& key, bool same_samples) {
  if (key == "data.seq_len" || key == "data.shuffle") return true;
  if (key.starts_with("data.")) return !same_samples && key != "data.eval";
  return key.starts_with("optimizer.") || key == "train.seed" || key == "train.batch_size" ||
         key == "model.source" || key == "model.init";
}

void refuse_changes(const Topology& topology, Topology stored, bool same_samples,
                    std::string_view allow) {
  follow_move(stored, topology);
  std::vector<std::string> keys = differing_keys(stored, topology);
  std::erase_if(keys, [&](const std::string& key) { return !changes_the_run(key, same_samples); });
  if (keys.empty()) return;
  const std::string& key = keys.front();
  const std::string others =
      keys.size() > 1
          ? fmt::format(" ({} changed too)", fmt::join(keys.begin() + 1, keys.end(), ", "))
          : "";
  topology.refuse(key, fmt::format("is {}, but the run in {} has {}{}; change it back, {}or set "
                                   "output.dir to a new folder",
                                   value_text(topology, key), topology.output.dir.string(),
                                   value_text(stored, key), others, allow));
}

}  // namespace

void require_same_model_keys(const Topology& topology, const Topology& stored,
                             const fs::path& where) {
  for (const std::string& key : differing_keys(stored, topology)) {
    if (!key.starts_with("model.config") && !key.starts_with("model.lora")) continue;
    refuse_other_model(where, key, value_text(stored, key), value_text(topology, key));
  }
}

void require_same_model(const Topology& topology, const ModelSpec& model,
                        const CheckpointState& stored, const fs::path& where) {
  const nlohmann::json there = essence_of(stored.config_json);
  const nlohmann::json here = essence_of(model.config_json);
  // Only keys that both have, since a later release may write more of the defaults.
  for (const auto& [key, value] : there.items()) {
    if (here.contains(key) && here[key] != value) {
      refuse_other_model(where, key, value.dump(), here[key].dump());
    }
  }
  require_same_model_keys(topology, Topology::parse(stored.topology_toml, where), where);
}

protocol::Progress resume_point(const Topology& topology, const std::string& data_fingerprint,
                                const CheckpointState& stored, bool allow_changes) {
  const Topology before = Topology::parse(stored.topology_toml, topology.output.dir);
  const bool same_samples = data_fingerprint == stored.data_fingerprint;
  if (!allow_changes) {
    refuse_changes(topology, before, same_samples, allow_changes_hint);
    if (!same_samples) {
      topology.refuse("data.train",
                      fmt::format("has other samples than the run in {} had; restore them, {}or "
                                  "set output.dir to a new folder",
                                  topology.output.dir.string(), allow_changes_hint));
    }
  }
  // Another optimizer starts with no state, and its bias correction must know that.
  const bool same_optimizer = before.optimizer.algorithm == topology.optimizer.algorithm;
  return {stored.step, same_optimizer ? stored.updates : 0, stored.cursor};
}

std::optional<int64_t> finished_step(const Topology& topology, int64_t checkpoint_step) {
  const RecordedRun run(topology.output.dir);
  const int64_t exported = run.exported_step().value_or(0);
  // After a start without checkpoints, model/ is the only copy of its steps.
  const bool unsaved = run.topology && run.topology->checkpoint.every == 0;
  const int64_t step = unsaved ? std::max(checkpoint_step, exported) : checkpoint_step;
  if (step < topology.train.steps || (topology.output.export_model && exported < step)) return {};
  return step;
}

bool finished_without_checkpoint(const Topology& topology, bool allow_changes) {
  const fs::path& folder = topology.output.dir;
  const RecordedRun run(folder);
  const bool ended = run.end && run.last_step > 0;
  const bool has_result = ended || run.has_model;
  if (!has_result && run.last_step == 0) return false;

  if (run.topology) {
    require_same_model_keys(topology, *run.topology, folder);
    if (has_result || !allow_changes) {
      refuse_changes(topology, *run.topology, /*same_samples=*/false,
                     has_result ? "" : allow_changes_hint);
    }
    // A run that died before its first checkpoint starts again.
    if (!has_result || (!ended && run.last_step == run.topology->train.steps)) return false;
    if (ended && run.last_step >= topology.train.steps) return true;
  }
  topology.refuse("output.dir",
                  fmt::format("{} holds a run's output but no checkpoint to go on from, and it is "
                              "never overwritten; name a new folder, or remove that one",
                              folder.string()));
}

}  // namespace actorpp
