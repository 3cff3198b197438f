#include "cli/init.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <iostream>
#include <set>
#include <utility>

#include "actorpp/error.hpp"
#include "cli/console.hpp"
#include "data/batches.hpp"
#include "data/hub.hpp"
#include "dsl/keys.hpp"
#include "dsl/schema.hpp"
#include "dsl/toml_text.hpp"
#include "plan/resolve.hpp"
#include "plan/text.hpp"
#include "site/site.hpp"
#include "store/run_folder.hpp"

namespace actorpp::cli {
namespace {

namespace fs = std::filesystem;

/// The keys that the file sets, and those that it offers behind a #.
const std::set<std::string> set_keys = {
    "model.source",      "data.train",  "data.seq_len",     "pipeline.stages", "pipeline.chunks",
    "pipeline.schedule", "train.steps", "train.batch_size", "optimizer.lr",    "parallel.replicas"};
const std::set<std::string> offered_keys = {
    "model.init",         "model.lora.rank",    "model.lora.alpha",       "data.eval",
    "pipeline.layers",    "pipeline.recompute", "pipeline.device",        "parallel.tensor",
    "parallel.zero",      "parallel.offload",   "train.precision",        "train.eval_every",
    "optimizer.schedule", "checkpoint.every",   "optimizer.warmup_steps", "output.tensorboard"};

Topology given_topology(const InitOptions& options) {
  try {
    Topology topology =
        Topology::parse("", {},
                        {"model.source=" + dsl::toml_text(options.model),
                         "data.train=" + dsl::toml_text(options.data.value_or("random"))});
    if (!topology.data.random) require_data_files(topology, DataUse::Train);
    topology.origins.clear();
    return topology;
  } catch (const InputError& error) {
    const std::string text = error.what();  // it starts with "--set", which the user did not type
    throw InputError(text.substr(text.find(": ") + 2));
  }
}

/// The deepest pipeline that fills the ranks, since that needs the least memory.
void choose_layout(Topology& topology, const ModelSpec& model, int ranks) {
  int stages = std::clamp(model.blocks(), 1, std::min(ranks, max_stages));
  while (ranks % stages != 0) --stages;
  topology.pipeline.stages = stages;
  topology.train.batch_size = std::max<int64_t>(topology.train.batch_size, 4 * ranks);
}

/// Relative where the file lies beside or under the topology, so that they can move together.
std::string as_written(const fs::path& path, const fs::path& folder) {
  const fs::path relative = path.lexically_relative(folder);
  return relative.empty() || *relative.begin() == ".." ? path : "." / relative;
}

std::string commented(Topology topology, const fs::path& folder) {
  if (!topology.data.random) topology.data.train = {as_written(topology.data.train[0], folder)};
  topology.model.source = as_written(topology.model.source, folder);
  topology.model.lora.emplace();
  std::string text;
  for (const std::string& table : dsl::tables()) {
    std::string lines;
    for (const dsl::Key& key : dsl::keys()) {
      const bool set = set_keys.contains(key.dotted());
      if (key.table != table || !(set || offered_keys.contains(key.dotted()))) continue;
      lines += fmt::format("# {}\n{}{} = {}\n", dsl::meaning_of(key.dotted()), set ? "" : "# ",
                           key.name, key.write(topology).value());
    }
    if (lines.empty()) continue;
    // Its mere presence turns LoRA on.
    const bool lora = table == "model.lora";
    text += fmt::format("\n{}[{}]\n{}", lora ? "# " + dsl::meaning_of(table) + "\n# " : "", table,
                        lines);
  }
  return text;
}

std::string heading(const ModelSpec& model, int ranks) {
  const std::string schema = site::topology_schema();
  const bool named = fs::exists(schema) && dsl::toml_text(schema) == '"' + schema + '"';
  return fmt::format(
      "{}# For {} with {} parameters in {}, on mpirun -n {}.\n"
      "# `actorpp check` prints what each rank would hold; `actorpp plan` finds a faster layout.\n",
      named ? "#:schema " + schema + "\n" : "", model.family, count_text(model.parameters()),
      counted(model.blocks(), "block"), ranks);
}

std::string shell_word(const fs::path& file) {
  std::string name = file.string().starts_with('-') ? "." / file : file;
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("_-+./").find(letter) != std::string::npos;
  };
  if (std::ranges::all_of(name, is_plain)) return name;
  std::string word = "'";
  for (const char letter : name) word += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return word + "'";
}

}  // namespace

int init_command(const InitOptions& options) {
  const fs::path& file = options.topology.file;
  const int ranks = options.topology.ranks;
  if (!file.has_filename() || fs::is_directory(file)) {
    throw InputError(
        fmt::format("-o: \"{}\" is no file's name; give one such as train.toml", file.string()));
  }
  const fs::path folder = fs::weakly_canonical(fs::absolute(file).parent_path());
  if (!fs::is_directory(folder) || access(folder.c_str(), W_OK) != 0) {
    throw InputError(fmt::format("-o: {} is no folder that you can write to", folder.string()));
  }
  if (!options.force && fs::exists(fs::symlink_status(file))) {
    throw InputError(fmt::format("{} exists; name another file with -o, or replace it with --force",
                                 file.string()));
  }

  Topology topology = given_topology(options);
  const fs::path model_folder = fetch_model(topology, Fetch::Config, say);
  // The model is described at any length, to learn the longest that it takes.
  const int64_t usual_length = std::exchange(topology.data.seq_len, 1);
  const auto longest = describe_model(topology, model_folder).max_positions;
  topology.data.seq_len = std::min(usual_length, longest.value_or(usual_length));
  const ModelSpec model = describe_model(topology, model_folder);
  choose_layout(topology, model, ranks);
  const Layout layout = resolve_layout(topology, model, ranks);

  write_file_atomically(folder / file.filename(),
                        heading(model, ranks) + commented(topology, folder));
  std::cout << fmt::format(
      "Wrote {0}: {1} x {2}.{3}\n\n  actorpp check {4} -n {5}\n  mpirun -n {5} actorpp run {4}\n",
      file.string(), counted(layout.stages(), "stage"), counted(layout.replicas, "replica"),
      topology.data.random ? " It trains on random tokens until you set data.train." : "",
      shell_word(file), ranks);
  return 0;
}

}  // namespace actorpp::cli
