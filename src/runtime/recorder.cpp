#include "runtime/recorder.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <numeric>

#include "base/text.hpp"
#include "cost/memory.hpp"
#include "device/failure.hpp"
#include "plan/resolve/devices.hpp"
#include "plan/resolve/resolve.hpp"
#include "protocol/learning_rate.hpp"
#include "report/files.hpp"
#include "runtime/overwrite.hpp"
#include "runtime/recorded_run.hpp"
#include "store/export_record.hpp"
#include "store/run_folder.hpp"

namespace actorpp {

Recorder::~Recorder() {
  if (report_) failure_in([&] { abandon_export(startup_->topology().output.dir / "model"); });
}

void Recorder::record(const Event& event) {
  const bool starts = std::holds_alternative<StartEvent>(event);
  if (starts) open();
  if (report_) report_->record(event);
  if (console_) console_->show(event);
  if (starts) log_changes();
  if (const auto* end = std::get_if<EndEvent>(&event)) name_the_model(*end);
}

void Recorder::prepare_folder() const {
  const Supervision& supervision = startup_->setup.supervision;
  const std::filesystem::path& folder = startup_->topology().output.dir;
  const Notify& warn = options_->on_warning;
  abandon_export(folder / "model", warn);
  // An older release's model/ has no export record. Write one before its evidence is replaced.
  if (const RecordedRun run(folder); !read_export_record(run.model_folder)) {
    if (const auto step = run.exported_step()) write_export_record(run.model_folder, *step, {});
  }
  if (options_->overwrite) remove_run(folder, warn);
  const protocol::Job& job = supervision.job;
  tidy_checkpoints(folder, job.checkpoint_before_snapshot.value_or(job.start.step), warn);
  // A crash may have come between a checkpoint and its link.
  const int64_t best = job.start.best.step;
  if (startup_->topology().checkpoint.keep_best && is_checkpoint(checkpoint_folder(folder, best))) {
    link_best_checkpoint(folder, best);
  }
  write_file_atomically(folder / resolved_file, supervision.checkpoint.topology_toml);
}

void Recorder::log_changes() const {
  const int64_t step = startup_->setup.supervision.job.start.step;
  for (const Change& change : startup_->allowed_changes) {
    if (options_->on_warning) {
      options_->on_warning(fmt::format("after step {}, {} changes from {} to {}", step, change.key,
                                       change.from, change.to));
    }
    const nlohmann::ordered_json line = {{"event", "change"},
                                         {"step", step},
                                         {"key", change.key},
                                         {"from", change.from},
                                         {"to", change.to}};
    const std::filesystem::path file = startup_->topology().output.dir / report::metrics_file;
    LogFile(file, /*appends=*/true)
        .write(line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n");
  }
}

void Recorder::name_the_model(const EndEvent& end) const {
  if (options_->console == nullptr || !startup_->topology().output.export_model) return;
  const std::filesystem::path folder = startup_->topology().output.dir / "model";
  const auto record = read_export_record(folder);
  if (!record || record->step != end.step) return;
  const char* kind = !startup_->model->lora    ? ""
                     : record->inputs.own_base ? " (a PEFT adapter, with its base, whose weights, "
                                                 "config or stop tokens are not model.source's)"
                                               : " (a PEFT adapter)";
  *options_->console << fmt::format("Model:  {}{}\n", folder.string(), kind) << std::flush;
  const std::filesystem::path best = best_link(folder.parent_path());
  if (!startup_->topology().checkpoint.keep_best || !is_symlink(best)) return;
  *options_->console << fmt::format("Best:   {} ({})\n", best.string(), read_symlink(best).string())
                     << std::flush;
}

void Recorder::open() {
  const Topology& topology = startup_->topology();
  const Layout& layout = startup_->layout();
  if (startup_->has_folder()) prepare_folder();
  std::ostream* console = options_->console;
  if (console != nullptr) {
    *console << describe_layout(topology, *startup_->model, layout)
             << (startup_->data_line.empty() ? "" : "Data:     " + startup_->data_line + "\n")
             << std::flush;
  }
  if (options_->on_warning) give_warnings(options_->on_warning);
  if (startup_->has_folder()) {
    report_.emplace(topology, *startup_->model, layout, console != nullptr ? *console : nowhere_,
                    options_->console_is_terminal,
                    startup_->share.cores * layout.ranks / *topology.train.threads);
  } else if (console != nullptr) {
    console_.emplace(*console, options_->console_is_terminal, topology.train.steps);
  }
}

// Warns at the start of settings that have no effect, and of a run that will not fit in memory.
void Recorder::give_warnings(const Notify& warn) const {
  const Topology& topology = startup_->topology();
  if (topology.train.eval_every > 0 && !startup_->has_data(DataUse::Eval)) {
    warn("train.eval_every has no effect, as data.eval is not set");
  }
  if (const std::string& problem = startup_->inputs.tokenizer_problem;
      !problem.empty() && startup_->has_folder()) {
    warn(fmt::format("warning: {}; the export gets the tokenizer's files as they are", problem));
  }
  if (const auto& trace = topology.output.trace; trace && trace->front() > topology.train.steps) {
    warn(fmt::format("output.trace has no effect, as the run ends at step {}",
                     topology.train.steps));
  }
  if (topology.train.precision != Topology::Precision::Fp16 &&
      topology.train.loss_scale != Topology::Train().loss_scale) {
    warn(R"(train.loss_scale has no effect, as train.precision is not "fp16")");
  }
  const Topology::Optimizer& optimizer = topology.optimizer;
  const int64_t warmup = warmup_steps(optimizer, topology.train.steps);
  if (optimizer.schedule == Topology::RateSchedule::Wsd &&
      warmup + *optimizer.decay_steps > topology.train.steps) {
    warn(fmt::format(
        "optimizer.decay_steps is {}, but only {} follow the warm-up; the decay takes those",
        *optimizer.decay_steps,
        counted(std::max<int64_t>(0, topology.train.steps - warmup), "step")));
  }
  const int64_t start = startup_->setup.supervision.job.start.step;
  if (topology.output.profile && !topology.output.trace &&
      start + topology.output.ignore_steps >= topology.train.steps) {
    warn("output.profile has no effect, as the run ends within output.ignore_steps");
  }
  const Layout& layout = startup_->layout();
  if (startup_->own || on_accelerators(layout.devices)) return;
  const std::vector<double> ranks = MemoryModel(topology, *startup_->model, false).ranks(layout);
  const double needed = std::accumulate(ranks.begin(), ranks.end(), 0.0);
  const double memory = static_cast<double>(startup_->share.memory_bytes) * layout.ranks;
  if (needed <= memory) return;
  warn(fmt::format(
      "with samples of data.seq_len tokens the run needs {}, and its ranks have {}; if it is "
      "killed, `actorpp plan` looks for a layout that fits",
      bytes_text(needed), bytes_text(memory)));
}

}  // namespace actorpp
