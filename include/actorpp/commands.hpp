#pragma once

#include <cstdint>
#include <filesystem>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "actorpp/events.hpp"
#include "actorpp/topology.hpp"

// The commands of the program `actorpp` that run in one process and need no MPI. An option means
// what the flag of its name does, and messages call it by that flag. All throw InputError or
// RunError.
namespace actorpp::commands {

struct Output {
  std::ostream& stream;  // gets what the program prints on standard output
  bool json = false;     // one JSON object in place of text, from check, data, simulate and plan
  Notify on_warning;     // gets what the program prints on standard error
};

/// A topology, and the cluster that it is meant for.
struct TopologyOptions {
  std::filesystem::path file;
  std::vector<std::string> overrides;  // "table.key=VALUE"
  int ranks = 1;
  std::optional<std::string> hardware;   // one of gpu_names, or a file
  std::optional<std::string> memory;     // of each device, such as "80GB"
  std::optional<std::string> text = {};  // in place of the file's, which then only names it
};

struct InitOptions {
  TopologyOptions topology{.file = "train.toml"};  // the file is the one to write
  std::string model;                               // a Hugging Face folder or hub name
  std::optional<std::string> data;                 // empty: random tokens
  bool config_only = false;
  bool force = false;
};
/// Writes a commented topology with a planned layout.
void init(const InitOptions& options, const Output& output);

struct CheckOptions {
  TopologyOptions topology;
  bool config_only = false;  // open neither the data nor the weights
};
/// Refuses what a run would refuse, and says whether the layout fits in memory.
void check(const CheckOptions& options, const Output& output);

struct DataOptions {
  TopologyOptions topology;
  int samples = 3;    // to print
  bool eval = false;  // the evaluation's data, in place of the training's
};

/// Prints samples with their scored tokens marked, the records' lengths, and how many are cut or
/// have nothing to score.
void show_data(const DataOptions& options, const Output& output);

struct SimulateOptions {
  TopologyOptions topology;  // with no file, the bare costs below are used
  std::optional<std::string> schedule;
  std::optional<int> stages;
  std::optional<int> chunks;
  std::optional<int> virtual_stages;
  std::optional<std::string> costs;  // "F,B,W,C"
  std::optional<double> max_in_flight;
  std::optional<std::filesystem::path> trace;
  bool no_barrier = false;
};
/// Predicts a step's time, memory and traffic.
void simulate(const SimulateOptions& options, const Output& output);

struct PlanOptions {
  TopologyOptions topology;
  std::optional<std::filesystem::path> output;  // for the best plan's topology
};
/// Searches layouts and schedules for the fastest that fit. Throws InputError if none does.
void plan(const PlanOptions& options, const Output& output);

/// `options.overrides`, with the layout's keys set to the fastest layout that fits `options.ranks`.
/// The batches stay the same. It describes the layout in a line, and throws InputError if none
/// fits.
std::vector<std::string> replanned_overrides(const TopologyOptions& options, const Output& output);

struct ExportOptions {
  std::filesystem::path checkpoint;  // or a run's folder
  std::filesystem::path out;
  bool merge_lora = false;
  std::optional<std::string> dtype;  // empty: the run's output.dtype
  std::filesystem::path base;        // where an adapter's model.source has moved
};
/// Writes trained weights as a Hugging Face model or a PEFT adapter.
void export_weights(const ExportOptions& options, const Output& output);

/// Writes a run's report.html again, and returns its path.
std::filesystem::path write_report(const std::filesystem::path& run_dir);

/// The step of a run's newest checkpoint, or 0.
int64_t checkpoint_step(const std::filesystem::path& run_dir);
/// Whether a run's metrics.jsonl ends with the run's last step and its export.
bool is_finished(const std::filesystem::path& run_dir);

/// What `eval` and `generate` give a Runtime. `path` is a topology file, or the folder of a run, a
/// checkpoint, a model or an adapter, which gets one stage for each of `ranks`.
Topology inference_topology(const std::filesystem::path& path,
                            const std::vector<std::string>& overrides = {}, int ranks = 1);

}  // namespace actorpp::commands
