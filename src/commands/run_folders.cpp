#include "actorpp/commands.hpp"
#include "report/files.hpp"
#include "report/metrics.hpp"
#include "report/run_report.hpp"
#include "runtime/recorded_run.hpp"
#include "runtime/stored_run.hpp"
#include "spec/config.hpp"
#include "store/checkpoint.hpp"
#include "store/folder_names.hpp"

namespace actorpp::commands {
namespace {

namespace fs = std::filesystem;

/// Every rank reads this, so it avoids the checksums of the weights where it can.
Topology topology_in(const fs::path& folder) {
  if (RecordedRun::is_started(folder)) {
    if (auto recorded = RecordedRun(folder).topology) return *recorded;
  }
  if (is_checkpoint(folder)) return topology_of(StoredRun(folder));
  const StoredRun stored = require_stored_run(folder, {});
  Topology topology = topology_of(stored);
  // The default length must not refuse a model with few positions.
  if (const auto whole = stored.whole_model(); whole && !stored.topology) {
    const auto config = read_json_object(*whole / folder_names::config);
    if (config.contains("n_positions") && config["n_positions"] < topology.data.seq_len) {
      topology.data.seq_len = config["n_positions"];
    }
  }
  return topology;
}

}  // namespace

fs::path write_report(const fs::path& run_dir) { return write_html_report(run_dir); }

int64_t checkpoint_step(const fs::path& run_dir) { return last_published_step(run_dir); }

bool is_finished(const fs::path& run_dir) {
  const fs::path metrics = run_dir / report::metrics_file;
  if (!fs::is_regular_file(metrics)) return false;
  // A run logs its end after the export, which follows the last checkpoint.
  const std::optional<EndEvent> end = report::read_history(metrics, report::Damage::PassOver).end;
  return end && !end->interrupted;
}

Topology inference_topology(const fs::path& path, const std::vector<std::string>& overrides,
                            int ranks) {
  if (!fs::is_directory(path)) {
    Topology topology = Topology::load(path, overrides);
    // The default is under the working directory, and the run may have started beside its file.
    const fs::path beside = fs::absolute(path).parent_path() / "runs" / path.stem();
    if (!topology.origins.contains("output.dir") && !fs::exists(topology.output.dir) &&
        fs::exists(beside)) {
      topology.output.dir = beside.lexically_normal();
    }
    return topology;
  }
  Topology topology = topology_in(path);
  // The run's own layout was for its ranks and devices.
  topology.pipeline = {.stages = ranks};
  topology.parallel = {};
  topology.train.threads.reset();
  topology.output.dir = fs::absolute(path).lexically_normal();
  topology = Topology::parse(topology.to_toml(), path, overrides);
  // A message must not send the user to a line of a text that only exists here.
  for (auto& [key, origin] : topology.origins) {
    if (origin != "--set") origin = path.string();
  }
  return topology;
}

}  // namespace actorpp::commands
