#include <fmt/format.h>
#include <unistd.h>

#include <cmath>
#include <numeric>
#include <optional>

#include "cli/commands.hpp"
#include "cli/console.hpp"
#include "cli/resume.hpp"
#include "cli/signals.hpp"
#include "cli/startup.hpp"
#include "data/hub.hpp"
#include "plan/devices.hpp"
#include "plan/memory.hpp"
#include "plan/rebalancer.hpp"
#include "plan/resolve.hpp"
#include "plan/text.hpp"
#include "report/run_report.hpp"
#include "store/run_folder.hpp"

namespace actorpp::cli {
namespace {

namespace fs = std::filesystem;

void resolve_steps(Topology& topology, int64_t samples) {
  const std::optional<double> epochs = std::exchange(topology.train.epochs, std::nullopt);
  if (!epochs) return;
  // Without the slack, 1.1 epochs of 100 samples would be a little more than 110.
  const double steps =
      *epochs * static_cast<double>(samples) / static_cast<double>(topology.train.batch_size);
  topology.train.steps = static_cast<int64_t>(std::ceil(steps * (1 - 1e-14)));
}

/// Opens the data, and leaves nothing `auto` in the topology.
void resolve_run(const Session& session, Startup& startup) {
  Assignment& assignment = startup.setup.assignment;
  Supervision& supervision = startup.setup.supervision;
  Topology& topology = startup.topology();
  assignment.train_data = open_data(session, startup, DataUse::Train);
  if (!topology.data.eval.empty())
    assignment.eval_data = open_data(session, startup, DataUse::Eval);

  session.from_first([&] {
    if (topology.train.epochs && topology.data.random) {
      topology.refuse("train.epochs", "random data has no epochs; give train.steps");
    }
    resolve_steps(topology, assignment.train_data->samples());
    const fs::path tokenizer = fetch_tokenizer(topology, startup.model_folder, say);
    // Workers that take turns on cores time each other's work, and no split shortens their step.
    if (startup.share.cores < startup.layout().workers_per_rank()) {
      topology.supervisor.rebalance = topology.supervisor.rebalance.value_or(false);
    }
    topology = with_layout(topology, startup.layout());
    if (*topology.supervisor.rebalance && startup.layout().stages() > 1) {
      supervision.job.rebalance =
          measured_rebalancer(topology, *startup.model, startup.share.memory_bytes);
    }
    if (topology.data.tokenizer == "auto" &&
        (topology.model.source.empty() || !tokenizer.empty())) {
      topology.data.tokenizer = tokenizer.empty() ? "bytes" : topology.model.source;
    }

    supervision.job.eval_samples = assignment.eval_data ? assignment.eval_data->samples() : 0;
    supervision.export_sources = {topology.model.source, startup.model_folder, tokenizer};
    supervision.checkpoint = {.topology_toml = topology.to_toml(),
                              .config_json = startup.model->config_json,
                              .data_fingerprint = assignment.train_data->fingerprint()};
    return "";
  });
}

/// Finds the weights and the step to start from. Returns false if nothing is left to do.
bool find_start(const Session& session, Startup& startup, bool allow_changes) {
  const Topology& topology = startup.topology();
  const fs::path& folder = topology.output.dir;
  Supervision& supervision = startup.setup.supervision;
  const fs::path checkpoint =
      session.from_first([&] { return newest_checkpoint(folder, say).value_or("").string(); });

  CheckpointState stored;
  session.together([&] {
    if (checkpoint.empty()) return use_source_weights(session, startup);
    stored = use_checkpoint(startup, checkpoint);
  });
  const std::string finished = session.from_first([&]() -> std::string {
    if (checkpoint.empty()) {
      return finished_without_checkpoint(topology, allow_changes) ? "is finished" : "";
    }
    supervision.job.start =
        resume_point(topology, supervision.checkpoint.data_fingerprint, stored, allow_changes);
    const std::optional<int64_t> step = finished_step(topology, stored.step);
    return step ? fmt::format("is finished, at step {}; raise train.steps to go on", *step) : "";
  });
  if (session.first() && !finished.empty()) {
    std::cout << "The run in " << folder.string() << " " << finished << ".\n";
  }
  return finished.empty();
}

StartEvent start_event(const Session& session, const Layout& layout) {
  StartEvent event{
      layout.ranks,   {}, layout.stages(), layout.replicas, layout.blocks, layout.tensor,
      layout.sequence};
  for (const std::string& pid : session.transport().all_gather(std::to_string(getpid()))) {
    event.pids.push_back(std::stoll(pid));
  }
  return event;
}

/// What a user would otherwise find out at the run's end, or from the kernel's killing it.
void give_warnings(const Topology& topology, const Startup& startup) {
  if (topology.train.eval_every > 0 && topology.data.eval.empty()) {
    say("train.eval_every has no effect, as data.eval is not set");
  }
  if (const auto& trace = topology.output.trace; trace && trace->front() > topology.train.steps) {
    say(fmt::format("output.trace has no effect, as the run ends at step {}",
                    topology.train.steps));
  }
  const Layout& layout = startup.layout();
  if (on_accelerators(layout.devices)) return;
  const std::vector<double> ranks = MemoryModel(topology, *startup.model, false).ranks(layout);
  const double needed = std::accumulate(ranks.begin(), ranks.end(), 0.0);
  const double memory = static_cast<double>(startup.share.memory_bytes) * layout.ranks;
  if (needed <= memory) return;
  say(fmt::format(
      "with samples of data.seq_len tokens the run needs {}, and its ranks have {}; if it is "
      "killed, `actorpp plan` looks for a layout that fits",
      bytes_text(needed), bytes_text(memory)));
}

int run(const Session& session, Topology given, bool allow_changes) {
  catch_early_signals();
  std::optional<RunLock> lock;
  session.together([&] {
    if (session.first()) lock.emplace(given.output.dir);
  });
  Startup startup = start_up(session, std::move(given));
  resolve_run(session, startup);
  if (!find_start(session, startup, allow_changes)) return 0;

  const Topology& topology = startup.topology();
  Supervision& supervision = startup.setup.supervision;
  catch_stop_signals();
  startup.setup.stop_requested = stop_signalled;
  const StartEvent start = start_event(session, startup.layout());
  std::optional<RunReport> report;
  session.together([&] {
    if (!session.first()) return;
    const int64_t step = supervision.job.start.step;
    tidy_checkpoints(topology.output.dir, step);
    write_file_atomically(topology.output.dir / "resolved.toml",
                          supervision.checkpoint.topology_toml);
    std::cout << describe_layout(topology, *startup.model, startup.layout()) << std::flush;
    give_warnings(topology, startup);
    report.emplace(topology, *startup.model, startup.layout(), std::cout, isatty(STDOUT_FILENO),
                   startup.share.cores * start.ranks / *topology.train.threads);
    report->record(start);
    if (step > 0) report->record(ResumeEvent{step});
    supervision.on_event = [&](const Event& event) { report->record(event); };
  });

  const protocol::Stop stop = run_job(startup.setup, session.transport());
  report.reset();
  session.check(stop);
  if (stop.reason != protocol::Stop::Reason::Interrupted) return 0;
  const bool resumable = topology.checkpoint.every > 0;
  if (session.first()) {
    say(resumable ? "stopped by a signal; the same command resumes the run"
                  : "stopped by a signal, and checkpoint.every = 0 leaves nothing to resume from");
  }
  return resumable ? exit_interrupted : exit_failure;
}

}  // namespace

int run_command(const TopologyOptions& options, bool allow_changes) {
  const int status = in_session(options, [&](const Session& session, Topology topology) {
    return run(session, std::move(topology), allow_changes);
  });
  if (stop_signalled()) keep_exit_status();
  return status;
}

}  // namespace actorpp::cli
