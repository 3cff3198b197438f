#include "runtime/resume.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <ranges>

#include "dsl/settings.hpp"
#include "runtime/recorded_run.hpp"
#include "store/checkpoint.hpp"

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
  refuse_path(where,
              "holds another model's run ({} is {} there, and {} here); {}or set "
              "output.dir to a new folder",
              key, there, here, overwrite_hint);
}

/// Data files may move or be named another way, as long as the samples stay the same.
bool changes_the_run(const std::string& key, bool same_samples) {
  if (key == "data.seq_len" || key == "data.shuffle") return true;
  if (key.starts_with("data.")) return !same_samples && key != "data.eval";
  return key.starts_with("optimizer.") || key.starts_with("moe.") || key == "train.seed" ||
         key == "train.batch_size" || key == "model.source" || key == "model.revision" ||
         key == "model.init" || key == "model.lora.source" || key == "train.objective" ||
         key == "dpo.beta";
}

std::vector<Change> changed_keys(const Topology& topology, Topology stored, bool same_samples) {
  follow_move(stored, topology);
  std::vector<Change> changes;
  for (const std::string& key : differing_keys(stored, topology)) {
    // Older releases recorded no commit.
    if (key == "model.revision" && stored.model.revision == "main") continue;
    if (!changes_the_run(key, same_samples)) continue;
    changes.push_back({key, value_text(stored, key), value_text(topology, key)});
  }
  return changes;
}

void refuse_changes(const Topology& topology, const std::vector<Change>& changes,
                    std::string_view allow) {
  if (changes.empty()) return;
  std::string others;
  for (const Change& other : changes | std::views::drop(1)) others += ", " + other.key;
  const Change& change = changes.front();
  topology.refuse(change.key,
                  fmt::format("is {}, but the run in {} has {}{}; change it back, {}{}or set "
                              "output.dir to a new folder",
                              change.to, topology.output.dir.string(), change.from,
                              others.empty() ? "" : " (" + others.substr(2) + " changed too)",
                              allow, overwrite_hint));
}

}  // namespace

void require_same_model_keys(const Topology& topology, const Topology& stored,
                             const fs::path& where) {
  for (const std::string& key : differing_keys(stored, topology)) {
    const bool shapes_it = key.starts_with("model.config") || key == "model.quantize" ||
                           (key.starts_with("model.lora") && key != "model.lora.source");
    if (!shapes_it) continue;
    refuse_other_model(where, key, value_text(stored, key), value_text(topology, key));
  }
}

void require_same_config(const ModelSpec& model, const std::string& stored_config_json,
                         const fs::path& where) {
  const nlohmann::json there = essence_of(stored_config_json);
  const nlohmann::json here = essence_of(model.config_json);
  // Only keys that both have, since a later release may write more of the defaults.
  for (const auto& [key, value] : there.items()) {
    if (here.contains(key) && here[key] != value) {
      refuse_other_model(where, key, value.dump(), here[key].dump());
    }
  }
}

std::vector<Change> changes_since(const CheckpointState& stored, const Topology& topology,
                                  const std::string& data_fingerprint, bool allowed) {
  const bool same_samples = data_fingerprint == stored.data_fingerprint;
  std::vector<Change> changes = changed_keys(
      topology, Topology::parse(stored.topology_toml, topology.output.dir), same_samples);
  if (!allowed) {
    // A change applies to the steps that are left.
    const std::string allow =
        fmt::format("{}{}", stored.step >= topology.train.steps ? "raise train.steps and " : "",
                    allow_changes_hint);
    refuse_changes(topology, changes, allow);
    if (!same_samples) {
      topology.refuse("data.train",
                      fmt::format("has other samples than the run in {} had; restore them, {}{}or "
                                  "set output.dir to a new folder",
                                  topology.output.dir.string(), allow, overwrite_hint));
    }
  }
  if (!same_samples) changes.push_back({"samples", stored.data_fingerprint, data_fingerprint});
  return changes;
}

std::string training_settings(const Topology& topology) {
  std::string settings;
  for (const std::string& key : differing_keys(Topology(), topology)) {
    if (!key.starts_with("model.") && !changes_the_run(key, /*same_samples=*/true)) continue;
    settings += fmt::format("{} = {}\n", key, value_text(topology, key));
  }
  return settings;
}

protocol::Progress resume_point(const Topology& topology, const CheckpointState& stored,
                                const std::string& eval_fingerprint, bool allow_changes) {
  const Topology before = Topology::parse(stored.topology_toml, topology.output.dir);
  // Another optimizer starts with no state, and its bias correction must know that.
  const bool same_optimizer = before.optimizer.algorithm == topology.optimizer.algorithm;
  protocol::Progress progress{stored.step, same_optimizer ? stored.updates : 0, stored.cursor};
  // Whoever changes train.loss_scale means the scale to start there again.
  if (stored.loss_scale && before.train.loss_scale == topology.train.loss_scale) {
    progress.loss_scale = {stored.loss_scale->first, stored.loss_scale->second};
  }
  const bool same_loss =
      before.train.objective == topology.train.objective && before.dpo.beta == topology.dpo.beta;
  const bool comparable = same_loss && stored.eval_fingerprint == eval_fingerprint;
  const fs::path best = checkpoint_folder(topology.output.dir, stored.best.step);
  // A best that was not kept must not stop a later one from being kept.
  if (topology.checkpoint.keep_best && !is_checkpoint(best)) return progress;
  if (comparable) progress.best = stored.best;
  if (!comparable && topology.checkpoint.keep_best && before.checkpoint.keep_best &&
      !allow_changes) {
    topology.refuse("data.eval",
                    fmt::format("has other samples than those by which {} is the best, so that one "
                                "would be deleted; copy it and {}or restore the samples",
                                best.string(), allow_changes_hint));
  }
  return progress;
}

std::optional<int64_t> finished_step(const Topology& topology, const protocol::Progress& saved) {
  const int64_t checkpoint_step = saved.step;
  const RecordedRun run(topology.output.dir);
  const int64_t exported = run.exported_step().value_or(0);
  const int64_t steps =
      saved.best.exhausts(topology.train.patience) ? saved.step : topology.train.steps;
  // model/ may be the only copy of its steps. One whose checkpoint was lost is trained again.
  const bool unsaved = run.topology && run.topology->checkpoint.every == 0;
  if (exported > checkpoint_step && (exported > steps || (exported == steps && unsaved))) {
    return exported;
  }
  const bool needs_export = topology.output.export_model && exported != checkpoint_step;
  if (checkpoint_step < steps || needs_export || !run.end) return {};
  return checkpoint_step;
}

std::optional<int64_t> finished_without_checkpoint(const Topology& topology, bool allow_changes) {
  const fs::path& folder = topology.output.dir;
  const RecordedRun run(folder);
  const bool ended = run.end && run.last_step > 0;
  const bool has_result = ended || run.has_model;
  if (!has_result && run.last_step == 0) return {};

  std::string lack = "no checkpoint to go on from";
  if (run.topology) {
    require_same_model_keys(topology, *run.topology, folder);
    if (has_result || !allow_changes) {
      refuse_changes(topology, changed_keys(topology, *run.topology, /*same_samples=*/false),
                     has_result ? "" : allow_changes_hint);
    }
    const std::optional<int64_t> exported = run.exported_step();
    const bool stopped_early =
        ended && run.end->stopped_early && run.topology->train.patience == topology.train.patience;
    if (exported >= topology.train.steps || (exported && stopped_early)) return exported;
    // A run that died before its first checkpoint starts again.
    if (!has_result || (!ended && !exported && run.last_step == run.topology->train.steps))
      return {};
    if (ended && run.last_step >= topology.train.steps) {
      if (!topology.output.export_model) return run.last_step;
      lack = "no whole model/, and no checkpoint to export";
    }
  }
  topology.refuse("output.dir",
                  fmt::format("{} holds a run's output but {}; {}or name a new folder",
                              folder.string(), lack, overwrite_hint));
}

}  // namespace actorpp
