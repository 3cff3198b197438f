#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <limits>
#include <set>
#include <utility>

#include "actorpp/error.hpp"
#include "base/text.hpp"
#include "commands/study.hpp"
#include "device/cuda_module.hpp"
#include "dsl/keys.hpp"
#include "dsl/model_config.hpp"
#include "dsl/settings.hpp"
#include "dsl/toml_text.hpp"
#include "plan/explain/describe.hpp"
#include "plan/resolve/devices.hpp"
#include "plan/resolve/resolve.hpp"
#include "plan/search/pins.hpp"
#include "site/site.hpp"
#include "spec/precision.hpp"
#include "store/run_folder.hpp"

namespace actorpp::commands {
namespace {

namespace fs = std::filesystem;

/// The keys that the file always sets, and those that it offers behind a # unless it sets them.
const std::set<std::string> set_keys = {
    "model.source",      "data.train",  "data.seq_len",     "pipeline.stages", "pipeline.chunks",
    "pipeline.schedule", "train.steps", "train.batch_size", "optimizer.lr",    "parallel.replicas"};
const std::set<std::string> offered_keys = {
    "model.init",         "model.lora.rank",    "model.lora.alpha",       "data.eval",
    "pipeline.layers",    "pipeline.recompute", "pipeline.device",        "parallel.tensor",
    "parallel.zero",      "parallel.offload",   "train.precision",        "train.eval_every",
    "optimizer.schedule", "checkpoint.every",   "optimizer.warmup_steps", "output.tensorboard",
    "pipeline.hardware",  "pipeline.barrier"};

/// The usual AdamW rates for pretrained weights. The key's default is for a new model.
constexpr double fine_tuning_rate = 2e-5;
constexpr double adapter_rate = 2e-4;

/// This machine's first GPU, if the run would use it and no flag describes another.
const Device* local_gpu(const Study& study) {
  const Topology::Pipeline& pipeline = study.topology.pipeline;
  const bool described = study.device_bytes || !pipeline.hardware.empty();
  if (described || pipeline.device == "cpu" || count_gpus().count == 0) return nullptr;
  return &device_of(at::Device(at::kCUDA, 0));
}

void plan_for_gpu(const Device& gpu, Study& study) {
  Topology::Pipeline& pipeline = study.topology.pipeline;
  pipeline.hardware = gpu_named_like(gpu.compute_capability(), gpu.memory_bytes());
  pipeline.device = "cuda";
  if (pipeline.hardware.empty()) study.device_bytes = std::floor(gpu.memory_bytes() / 1e8) * 1e8;
  study.notify(
      fmt::format("planning for a GPU like this machine's ({}) for each rank",
                  study.device_bytes ? bytes_text(*study.device_bytes) : pipeline.hardware));
}

/// The fastest layout in the least memory, to within a factor of two. The cluster is too small.
Plan leanest_plan(const Study& study, Cluster cluster) {
  cluster.concurrent_workers = std::numeric_limits<double>::infinity();
  while (std::isfinite(cluster.rank_bytes)) {
    cluster.rank_bytes *= 2;
    std::vector<Plan> plans = best_plans(study.topology, study.model, cluster, 1);
    if (!plans.empty()) return std::move(plans.front());
  }
  throw InputError("--set: no layout has the keys that it fixes; fix fewer");
}

Plan best_or_leanest(const Study& study, const TopologyOptions& options) {
  const Cluster cluster = cluster_for(study, options.ranks);
  std::vector<Plan> plans = best_plans(study.topology, study.model, cluster, 1);
  if (!plans.empty()) return std::move(plans.front());
  if (options.memory || study.topology.parallel.memory_limit ||
      study.topology.origins.contains("pipeline.hardware")) {
    throw InputError(
        no_fit_text(study, cluster, smallest_plan(study.topology, study.model, cluster)));
  }
  // The file may be meant for another machine, or for `plan`.
  Plan plan = leanest_plan(study, cluster);
  study.notify(fmt::format(
      "no layout fits {} of {}, and the one written needs {} a rank; give more ranks, or name the "
      "GPUs that it will run on with --hardware",
      counted(cluster.ranks, "rank"), bytes_text(cluster.rank_bytes),
      bytes_text(plan.peak_bytes + plan.overhead_bytes)));
  return plan;
}

/// Chooses the device, the precision, the rate, and the sizes of a sample and of a batch.
Study with_first_settings(Topology topology, const TopologyOptions& options, const Output& output) {
  const bool has_length = is_pinned(topology, "data.seq_len");
  // The model is described at any length, to learn the longest that it takes.
  const int64_t usual_length = topology.data.seq_len;
  if (!has_length) topology.data.seq_len = 1;
  Study study(std::move(topology), options, output);
  Topology& chosen = study.topology;
  chosen.data.seq_len = std::min(usual_length, study.model.max_positions.value_or(usual_length));

  const Device* gpu = local_gpu(study);
  if (gpu != nullptr) plan_for_gpu(*gpu, study);
  constexpr int least_capability_for_bf16 = 80;
  if (asks_for_accelerators(chosen) && !is_pinned(chosen, "train.precision") &&
      (gpu == nullptr || gpu->compute_capability() >= least_capability_for_bf16)) {
    chosen.train.precision = Topology::Precision::Bf16;
  }
  if (!is_pinned(chosen, "train.batch_size")) {
    // Every replica gets as many samples, and at least four.
    const int64_t each = (chosen.train.batch_size + options.ranks - 1) / options.ranks;
    chosen.train.batch_size = std::max<int64_t>(each, 4) * options.ranks;
  }
  if (!chosen.model.random_init && !is_pinned(chosen, "optimizer.lr")) {
    chosen.optimizer.lr = chosen.model.lora ? adapter_rate : fine_tuning_rate;
  }
  study.model = describe_model(chosen, study.model_folder);
  return study;
}

/// The planner's layout, with "auto" for the replicas and the split where that means the same.
Plan first_plan(const Study& study, const TopologyOptions& options) {
  Plan plan = best_or_leanest(study, options);
  // "auto" lets the file serve other ranks and stages, and lets a run on the CPU rebalance.
  if (!is_pinned(study.topology, "parallel.replicas")) plan.topology.parallel.replicas.reset();
  Topology::Pipeline& pipeline = plan.topology.pipeline;
  if (pipeline.schedule == "auto") return plan;
  if (pipeline.virtual_stages == 1 && pipeline.schedule != "interleaved") {
    pipeline.virtual_stages.reset();
  }
  pipeline.layers = Topology::Split::ByCost;
  if (resolve_layout(plan.topology, study.model, options.ranks).blocks != plan.layout.blocks) {
    pipeline.layers = plan.layout.blocks;
  }
  return plan;
}

/// Relative where the file lies beside or under the topology, so that they can move together.
std::string as_written(const fs::path& path, const fs::path& folder) {
  const fs::path relative = path.lexically_relative(folder);
  return relative.empty() || *relative.begin() == ".." ? path : "." / relative;
}

std::string commented(Topology topology, const fs::path& folder) {
  const std::vector<std::string> changed =
      differing_keys(Topology::parse("", {}, {"model.source=/"}), topology);
  for (fs::path& file : topology.data.train) file = as_written(file, folder);
  topology.model.source = as_written(topology.model.source, folder);
  topology.pipeline.hardware = as_written(topology.pipeline.hardware, folder);
  // The table's mere presence turns LoRA on.
  const bool offers_lora = !topology.model.lora;
  if (offers_lora) topology.model.lora.emplace();

  std::string text;
  for (const std::string& table : dsl::tables()) {
    std::string lines;
    if (table == dsl::config_table) {
      for (const auto& [name, value] : dsl::model_config_texts(topology.model.config_json)) {
        lines += fmt::format("{} = {}\n", dsl::toml_key(name), value);
      }
    }
    for (const dsl::Key& key : dsl::keys()) {
      const bool set =
          set_keys.contains(key.dotted()) || std::ranges::count(changed, key.dotted()) > 0;
      const std::optional<std::string> value = key.write(topology);
      if (key.table != table || !value || !(set || offered_keys.contains(key.dotted()))) continue;
      lines += fmt::format("# {}\n{}{} = {}\n", dsl::meaning_of(key.dotted()), set ? "" : "# ",
                           key.name, *value);
    }
    if (lines.empty()) continue;
    const std::string offer = fmt::format("# {} Raise optimizer.lr to about {} with it.\n# ",
                                          dsl::meaning_of(table), adapter_rate);
    text += fmt::format("\n{}[{}]\n{}", offers_lora && table == "model.lora" ? offer : "", table,
                        lines);
  }
  return text;
}

std::string heading(const ModelSpec& model, int ranks) {
  const std::string schema = site::topology_schema();
  const bool named = fs::exists(schema) && dsl::toml_text(schema) == '"' + schema + '"';
  return fmt::format(
      "{}# For {} with {} parameters in {}, on mpirun -n {}.\n"
      "# The layout is planned for this seq_len, batch_size and precision. After a change,\n"
      "# `actorpp check` says whether it still fits, and `actorpp plan` finds another.\n",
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

Study given_study(const InitOptions& options, const Output& output) try {
  Topology topology = studied_topology(options.topology, [&](std::vector<std::string> overrides) {
    overrides.insert(overrides.begin(),
                     {"model.source=" + dsl::toml_text(options.model),
                      "data.train=" + dsl::toml_text(options.data.value_or("random"))});
    return Topology::parse("", {}, overrides);
  });
  Study study = with_first_settings(std::move(topology), options.topology, output);
  if (!options.config_only) check_inputs(study);
  return study;
} catch (const InputError& error) {
  // The model and the data are overrides that the user did not type after --set.
  const std::string text = error.what();
  if (!text.starts_with("--set: model.source") && !text.starts_with("--set: data.train")) throw;
  throw InputError(text.substr(text.find(": ") + 2));
}

}  // namespace

void init(const InitOptions& options, const Output& output) {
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

  const Study study = given_study(options, output);
  const Plan plan = first_plan(study, options.topology);
  write_file_atomically(folder / file.filename(),
                        heading(study.model, ranks) + commented(plan.topology, folder));
  output.stream << fmt::format(
      "Wrote {0}: {1}, in {2}.{3}\n\n  actorpp check {4} -n {5}{6}{7}\n"
      "  mpirun -n {5} actorpp run {4}\n",
      file.string(), describe_mode(plan.topology, plan.layout),
      precision_name(study.model.precision),
      study.topology.data.random ? " It trains on random tokens until you set data.train." : "",
      shell_word(file), ranks,
      study.device_bytes ? fmt::format(" --memory {}GB", *study.device_bytes / 1e9) : "",
      options.config_only ? " --config-only" : "");
}

}  // namespace actorpp::commands
