#include "runtime/recorded_run.hpp"

#include <algorithm>

#include "data/hub.hpp"
#include "report/files.hpp"
#include "report/metrics.hpp"
#include "store/checkpoint.hpp"
#include "store/export_record.hpp"

namespace actorpp {

namespace fs = std::filesystem;

bool RecordedRun::is_started(const fs::path& run_dir) {
  return fs::exists(run_dir / resolved_file) || has_checkpoint(run_dir);
}

RecordedRun::RecordedRun(const fs::path& run_dir)
    : model_folder(run_dir / "model"),
      has_model(holds_model(model_folder) || fs::is_regular_file(model_folder)) {
  const bool has_started = is_started(run_dir);
  try {
    if (has_started) topology = Topology::load(run_dir / resolved_file);
    // [output] is its last table, so one without it was cut off.
    if (topology && !topology->origins.contains("output.dir")) topology.reset();
  } catch (const InputError&) {
    topology.reset();
  }
  if (!fs::exists(run_dir / report::metrics_file)) return;
  // A crash may have damaged a run's own file, but nothing is appended to another program's.
  const report::History history =
      report::read_history(run_dir / report::metrics_file,
                           has_started ? report::Damage::PassOver : report::Damage::Refuse);
  if (!history.loss.empty()) last_step = static_cast<int64_t>(history.loss.back().step);
  end = history.end;
}

std::optional<int64_t> RecordedRun::exported_step() const {
  if (!has_model || !is_whole_export(model_folder)) return {};
  if (const auto record = read_export_record(model_folder)) return record->step;
  // Older releases wrote no record, so it is the export of a start that came to its end.
  if (!end || !topology || !topology->output.export_model) return {};
  if (end->interrupted && topology->checkpoint.every > 0) return {};
  return end->step;
}

fs::path moved_with_run(const fs::path& input, const Topology& stored, const fs::path& run_dir) {
  if (!input.is_absolute()) return input;
  return (fs::absolute(run_dir) / input.lexically_relative(stored.output.dir)).lexically_normal();
}

void recognize_deleted(const Topology& stored, Topology& now) {
  const auto recognize = [](const std::string& before, std::string& name) {
    if (is_hub_name(name) && before.starts_with('/') && before.ends_with("/" + name) &&
        !fs::exists(before)) {
      name = before;
    }
  };
  recognize(stored.model.source, now.model.source);
  recognize(stored.data.tokenizer, now.data.tokenizer);
}

void follow_move(Topology& stored, const Topology& now) {
  const auto moved = [&](const fs::path& before, const fs::path& after) {
    return moved_with_run(before, stored, now.output.dir) == after;
  };
  if (moved(stored.model.source, now.model.source)) {
    if (stored.data.tokenizer == stored.model.source) stored.data.tokenizer = now.model.source;
    stored.model.source = now.model.source;
  }
  if (moved(stored.data.tokenizer, now.data.tokenizer)) stored.data.tokenizer = now.data.tokenizer;
  if (stored.model.lora && now.model.lora &&
      moved(stored.model.lora->source, now.model.lora->source)) {
    stored.model.lora->source = now.model.lora->source;
  }
  if (moved(stored.data.chat_template, now.data.chat_template)) {
    stored.data.chat_template = now.data.chat_template;
  }
  if (std::ranges::equal(stored.data.train, now.data.train, moved)) {
    stored.data.train = now.data.train;
  }
}

}  // namespace actorpp
