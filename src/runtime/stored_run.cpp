#include "runtime/stored_run.hpp"

#include <fmt/format.h>

#include <utility>

#include "dsl/adapter_config.hpp"
#include "runtime/recorded_run.hpp"
#include "runtime/resume.hpp"
#include "spec/config.hpp"
#include "store/export_record.hpp"
#include "store/folder_names.hpp"
#include "store/manifest.hpp"

namespace actorpp {
namespace fs = std::filesystem;

StoredRun::StoredRun(fs::path checkpoint, Manifest its_manifest)
    : folder(std::move(checkpoint)),
      is_checkpoint(true),
      step(its_manifest.state.step),
      topology(Topology::parse(its_manifest.state.topology_toml, folder / manifest_name)),
      inputs(its_manifest.state.inputs),
      config_json(its_manifest.state.config_json),
      data_fingerprint(its_manifest.state.data_fingerprint),
      omits_base(its_manifest.state.omits_base),
      manifest(std::move(its_manifest)) {}

StoredRun::StoredRun(fs::path weights) : folder(std::move(weights)) {
  if (actorpp::is_checkpoint(folder)) {
    *this = StoredRun(folder, read_manifest(folder));
    return;
  }
  if (const fs::path named = (fs::absolute(folder) / "").lexically_normal().parent_path();
      named.filename() == "model" && fs::exists(named.parent_path() / resolved_file)) {
    const RecordedRun run(named.parent_path());
    step = run.exported_step().value_or(0);
    topology = run.topology;
  }
  if (const auto record = read_export_record(folder)) {
    step = record->step;
    inputs = record->inputs;
  }
}

bool StoredRun::is_adapter() const {
  return !folder.empty() && fs::exists(folder / folder_names::adapter_config);
}

std::optional<fs::path> StoredRun::whole_model() const {
  if (folder.empty() || is_checkpoint) return {};
  if (!is_adapter()) return folder;
  return inputs.own_base ? std::optional(folder / folder_names::base) : std::nullopt;
}

fs::path resumable_checkpoint(const fs::path& run_dir, const Notify& notify,
                              const CheckFiles& check) {
  try {
    return newest_checkpoint(run_dir, notify, check).value_or("");
  } catch (const DamagedCheckpoints& damage) {
    const RecordedRun run(run_dir);
    const std::optional<int64_t> step = run.exported_step();
    throw DamagedCheckpoints(
        fmt::format("{}\nRestore one from a copy, {}", damage.what(),
                    step ? fmt::format("or train on from {}, which is whole at step {}: name it in "
                                       "model.source, with another output.dir",
                                       run.model_folder.string(), *step)
                         : fmt::format("{}or choose another output.dir", overwrite_hint)));
  }
}

fs::path newest_weights(const fs::path& folder, const Notify& notify, const CheckFiles& check) {
  if (is_checkpoint(folder)) {
    verify_checkpoint(folder, check);
    return folder;
  }
  if (!RecordedRun::is_started(folder) && holds_model(folder)) return folder;
  const RecordedRun run(folder);
  const std::optional<int64_t> exported = run.exported_step();
  try {
    const auto checkpoint = newest_checkpoint(folder, notify, check);
    if (checkpoint) {
      const StoredRun saved(*checkpoint);
      // An adapter that was exported with its base outlives the source.
      const bool export_has_more = saved.step == exported && saved.omits_base &&
                                   saved.inputs.own_base && saved.inputs.base_identity != 0 &&
                                   !fs::exists(saved.topology.value().model.source);
      if (saved.step >= exported.value_or(0) && !export_has_more) return *checkpoint;
    }
  } catch (const DamagedCheckpoints& damage) {
    if (!run.has_model || !is_whole_export(run.model_folder)) {
      throw DamagedCheckpoints(fmt::format("{}\nRestore one from a copy", damage.what()));
    }
    if (notify) notify(fmt::format("warning: {}", damage.what()));
  }
  return run.has_model ? run.model_folder : fs::path();
}

StoredRun require_stored_run(const fs::path& folder, const Notify& notify) {
  const fs::path weights = fs::is_directory(folder) ? newest_weights(folder, notify) : "";
  if (!weights.empty()) return StoredRun(weights);
  refuse_path(folder, "{}. Name a run's folder, one of its checkpoints, or a model's folder",
              fs::is_directory(folder)
                  ? "it has no manifest.json, checkpoints/step-N, model/ or config.json"
                  : "no such folder");
}

Topology topology_of(const StoredRun& stored) {
  if (stored.topology) return *stored.topology;
  Topology topology = Topology::parse("", stored.folder);
  topology.model.source = fs::absolute(stored.folder);
  topology.model.random_init = false;
  if (!stored.is_adapter()) return topology;
  topology.model = dsl::read_adapter_config(stored.folder);
  if (stored.inputs.nf4) topology.model.quantize = Topology::Quantize::Nf4;
  if (fs::exists(stored.folder / folder_names::base)) {
    topology.model.source = stored.folder / folder_names::base;
    topology.model.revision = "main";
  }
  if (topology.model.source.empty()) {
    refuse_path(stored.folder / folder_names::adapter_config,
                "has no base_model_name_or_path; add it");
  }
  return topology;
}

fs::path fetch_base(Topology& topology, const StoredRun& stored, Fetch what, const Notify& notify) {
  const fs::path run_dir =
      fs::absolute(stored.folder / (stored.is_checkpoint ? "../.." : "..")).lexically_normal();
  const fs::path moved =
      moved_with_run(topology.model.source, stored.topology.value_or(topology), run_dir);
  if (!fs::exists(topology.model.source) && fs::exists(moved)) topology.model.source = moved;
  try {
    return fetch_model(topology, what, notify);
  } catch (const InputError& error) {
    if (!stored.omits_base) throw;
    throw InputError(
        fmt::format("{}. {} holds only adapters, and needs the model that they were trained on; "
                    "if that has moved, name it in model.source, or in export's --base",
                    error.what(), stored.folder.string()));
  }
}

}  // namespace actorpp
