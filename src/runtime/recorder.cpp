#include "runtime/recorder.hpp"

#include <fmt/format.h>

#include <numeric>

#include "plan/devices.hpp"
#include "plan/memory.hpp"
#include "plan/resolve.hpp"
#include "plan/text.hpp"
#include "store/run_folder.hpp"

namespace actorpp {

void Recorder::record(const Event& event) {
  if (std::holds_alternative<StartEvent>(event)) open();
  if (report_) report_->record(event);
  if (console_) console_->show(event);
}

void Recorder::open() {
  const Topology& topology = startup_->topology();
  const Supervision& supervision = startup_->setup.supervision;
  const Layout& layout = startup_->layout();
  if (startup_->has_folder()) {
    tidy_checkpoints(topology.output.dir, supervision.job.start.step);
    write_file_atomically(topology.output.dir / "resolved.toml",
                          supervision.checkpoint.topology_toml);
  }
  std::ostream* console = options_->console;
  if (console != nullptr) {
    *console << describe_layout(topology, *startup_->model, layout) << std::flush;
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

// What a user would otherwise find out at the run's end, or from the kernel's killing it.
void Recorder::give_warnings(const Notify& warn) const {
  const Topology& topology = startup_->topology();
  if (topology.train.eval_every > 0 && !startup_->has_data(DataUse::Eval)) {
    warn("train.eval_every has no effect, as data.eval is not set");
  }
  if (const auto& trace = topology.output.trace; trace && trace->front() > topology.train.steps) {
    warn(fmt::format("output.trace has no effect, as the run ends at step {}",
                     topology.train.steps));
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
