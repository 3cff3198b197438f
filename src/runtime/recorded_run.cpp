#include "runtime/recorded_run.hpp"

#include <algorithm>

#include "report/files.hpp"
#include "report/metrics.hpp"

namespace actorpp {

namespace fs = std::filesystem;

RecordedRun::RecordedRun(const fs::path& run_dir) : has_model(fs::exists(run_dir / "model")) {
  if (fs::exists(run_dir / "resolved.toml")) topology = Topology::load(run_dir / "resolved.toml");
  if (!fs::exists(run_dir / report::metrics_file)) return;
  // A crash may have damaged a run's own file, but nothing is appended to another program's.
  const report::History history = report::read_history(
      run_dir / report::metrics_file, topology ? report::Damage::PassOver : report::Damage::Refuse);
  if (!history.loss.empty()) last_step = static_cast<int64_t>(history.loss.back().step);
  end = history.end;
}

std::optional<int64_t> RecordedRun::exported_step() const {
  if (!has_model || !end || !topology || !topology->output.export_model) return {};
  if (end->interrupted && topology->checkpoint.every > 0) return {};
  return end->step;
}

fs::path moved_with_run(const fs::path& input, const Topology& stored, const fs::path& run_dir) {
  if (!input.is_absolute()) return input;
  return (fs::absolute(run_dir) / input.lexically_relative(stored.output.dir)).lexically_normal();
}

void follow_move(Topology& stored, const Topology& now) {
  const auto moved = [&](const fs::path& before, const fs::path& after) {
    return moved_with_run(before, stored, now.output.dir) == after;
  };
  if (moved(stored.model.source, now.model.source)) stored.model.source = now.model.source;
  if (moved(stored.data.tokenizer, now.data.tokenizer)) stored.data.tokenizer = now.data.tokenizer;
  if (std::ranges::equal(stored.data.train, now.data.train, moved)) {
    stored.data.train = now.data.train;
  }
}

}  // namespace actorpp
