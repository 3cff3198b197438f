#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "actorpp/error.hpp"
#include "cli/commands.hpp"
#include "cli/console.hpp"
#include "data/hub.hpp"
#include "runtime/recorded_run.hpp"
#include "store/checkpoint.hpp"
#include "store/files.hpp"
#include "store/folder_names.hpp"
#include "store/lora_merge.hpp"

namespace actorpp::cli {
namespace {

namespace fs = std::filesystem;

struct Trained {
  fs::path folder;  // which holds the tokenizer too
  Topology topology;
  ModelSpec model;
  std::shared_ptr<const TensorSource> weights;  // those that were trained
  std::shared_ptr<const TensorSource> base;     // under the adapters, if it is at hand
};

ModelSpec describe_config(Topology topology, const std::string& config_json) {
  topology.model.config_json = config_json;
  return describe_model(topology, {});
}

Trained from_checkpoint(const fs::path& folder) {
  const OpenCheckpoint checkpoint = open_checkpoint(folder);
  const Topology topology =
      Topology::parse(checkpoint.state.topology_toml, folder / "manifest.json");
  return {folder, topology, describe_config(topology, checkpoint.state.config_json),
          checkpoint.tensors, checkpoint.tensors};
}

Trained from_exported_model(const fs::path& run_dir, bool needs_base) {
  Trained trained{run_dir / "model", Topology::load(run_dir / "resolved.toml")};
  Topology& topology = trained.topology;
  if (!topology.model.lora) {
    topology.model.config_json = "{}";  // the folder's config has the overrides in it
    trained.model = describe_model(topology, trained.folder);
    trained.weights = open_model_folder(trained.folder, trained.model, say);
    return trained;
  }
  if (needs_base && topology.model.random_init) {
    throw InputError(fmt::format(
        "{}: the adapter's base model was random, and only a checkpoint keeps such a one. Train "
        "with checkpoint.every above 0",
        trained.folder.string()));
  }
  if (const fs::path moved = moved_with_run(topology.model.source, topology, run_dir);
      !fs::exists(topology.model.source) && fs::exists(moved)) {
    topology.model.source = moved;
  }
  const fs::path base = fetch_model(topology, needs_base ? Fetch::Everything : Fetch::Config, say);
  trained.model = describe_model(topology, base, has_separate_head(base));
  trained.weights = open_adapter_folder(trained.folder, trained.model);
  if (needs_base) trained.base = open_model_folder(base, trained.model, say);
  return trained;
}

Trained find_trained(const fs::path& from, bool needs_base) {
  if (is_checkpoint(from)) {
    verify_checkpoint(from);
    return from_checkpoint(from);
  }
  if (!fs::is_directory(from)) {
    throw InputError(
        fmt::format("{}: no such folder. Name a run's folder, or one of its checkpoints/step-N",
                    from.string()));
  }
  if (const auto newest = newest_checkpoint(from, say)) return from_checkpoint(*newest);
  const fs::path folder = fs::canonical(from);
  const fs::path run_dir = folder.filename() == "model" ? folder.parent_path() : from;
  if (fs::exists(run_dir / "resolved.toml") && fs::exists(run_dir / "model")) {
    return from_exported_model(run_dir, needs_base);
  }
  throw InputError(
      fmt::format("{}: it has no manifest.json, checkpoints/step-N or model/. Name a run's folder, "
                  "or one of its checkpoints",
                  from.string()));
}

void merge(Trained& trained) {
  if (!trained.model.lora) {
    throw InputError(fmt::format("{}: it was trained without LoRA. Leave out --merge-lora",
                                 trained.folder.string()));
  }
  auto config = nlohmann::json::parse(trained.model.config_json);
  // A head with an adapter merged in is no longer the embedding.
  if (std::ranges::count(trained.model.lora->targets, "lm_head") > 0) {
    config["tie_word_embeddings"] = false;
  }
  trained.weights = merge_adapters(trained.model, trained.base, trained.weights);
  trained.topology.model.lora.reset();
  trained.model = describe_config(trained.topology, config.dump());
}

void write(const Trained& trained, const fs::path& to) {
  // A folder that is there may be a mount point or someone's working directory, so it is filled
  // and not replaced.
  const bool fill = fs::exists(to);
  const fs::path folder = fill ? to / "export" : to;
  export_model(folder, trained.model, *trained.weights,
               {trained.topology.model.source, trained.folder, trained.folder});
  if (!fill) return;
  // Nothing loads the folder until its config is there.
  const char* config = trained.model.lora ? folder_names::adapter_config : folder_names::config;
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(folder), {})) {
    if (file.filename() != config) rename_durably(file, to / file.filename());
  }
  rename_durably(folder / config, to / config);
  remove_folder(folder);
}

}  // namespace

int export_command(const fs::path& from, const fs::path& to, bool merge_lora) {
  if (to.empty() || (fs::exists(to) && !(fs::is_directory(to) && fs::is_empty(to)))) {
    throw InputError(fmt::format(
        "{}: an export overwrites nothing. Name a new folder, or an empty one", to.string()));
  }
  Trained trained = find_trained(from, merge_lora);
  if (merge_lora) merge(trained);
  const fs::path target = fs::weakly_canonical(fs::absolute(to));
  write(trained, target.has_filename() ? target : target.parent_path());
  fmt::print("exported {} to {}, as {}\n", trained.folder.string(), to.string(),
             trained.model.lora ? "a PEFT adapter" : "a Hugging Face model");
  return 0;
}

}  // namespace actorpp::cli
