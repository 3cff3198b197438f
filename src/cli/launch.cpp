#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <fstream>
#include <memory>
#include <sstream>

#include "actorpp/error.hpp"
#include "actorpp/topology.hpp"
#include "cli/commands.hpp"
#include "cli/hosts.hpp"
#include "cli/launcher.hpp"
#include "cli/mpi_job.hpp"
#include "cli/signal_queue.hpp"

namespace actorpp::cli {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto first_pause = 250ms;
constexpr auto longest_pause = 30'000ms;
constexpr auto poll_interval = 50ms;
constexpr auto regrowth_interval = 3s;
constexpr double most_probe_seconds = 20;

/// Ranks report a frozen peer themselves. The launcher ends the job this much later, in case none
/// can: the only rank is frozen, or all are, or mpirun is.
constexpr double watchdog_grace_seconds = 2;

/// Watches what one start appends to metrics.jsonl.
class StartLog {
 public:
  explicit StartLog(std::filesystem::path file) : file_(std::move(file)), bytes_before_(bytes()) {}

  bool has_grown() const { return bytes() > bytes_before_; }
  bool has_step() {
    if (has_step_ || !has_grown()) return has_step_;
    std::ifstream file(file_);
    file.seekg(static_cast<std::streamoff>(bytes_before_));
    for (std::string line; !has_step_ && std::getline(file, line);) {
      has_step_ = line.find(R"("event":"step")") != std::string::npos;
    }
    return has_step_;
  }

 private:
  uintmax_t bytes() const {
    std::error_code absent;
    const uintmax_t size = std::filesystem::file_size(file_, absent);
    return absent ? 0 : size;
  }

  std::filesystem::path file_;
  uintmax_t bytes_before_;
  bool has_step_ = false;
};

/// Starts a job under mpirun, again after each failure, and on more ranks when hosts return.
class Launch {
 public:
  explicit Launch(const LaunchOptions& options)
      : options_(options),
        topology_(Topology::load(options.topology.file, options.topology.overrides)),
        allocation_{options.topology.ranks, options.mpirun_arguments} {
    if (options.min_ranks > options.topology.ranks) {
      throw InputError(fmt::format("--min-ranks is {}, and -n is only {}; lower it",
                                   *options.min_ranks, options.topology.ranks));
    }
    if (options.min_ranks && topology_.checkpoint.every == 0) {
      topology_.refuse("checkpoint.every",
                       "is 0, and --min-ranks needs a checkpoint to grow again; raise it");
    }
  }

  int run() {
    auto pause = first_pause;
    for (int restarts = 0;;) {
      StartLog log(topology_.output.dir / "metrics.jsonl");
      const bool has_ranks = find_ranks();
      if (signalled_) break;
      const int status = has_ranks ? run_once(log) : exit_failure;
      // After a signal, mpirun may report ranks that it killed as 0, or as the signal's number: 2
      // is then not bad input, and 0 means done only if the run says so.
      const bool was_told = signalled_ || growing_;
      const bool finished =
          status == 0 &&
          (!was_told || (log.has_grown() && commands::is_finished(topology_.output.dir)));
      if (finished || (status == exit_bad_input && !was_told)) return status;
      if (status == exit_interrupted && (signalled_ || !growing_)) return status;
      if (signalled_) break;
      if (std::exchange(growing_, false) && status == exit_interrupted) continue;

      const std::string failure =
          has_ranks ? fmt::format("the job failed with status {}", status)
                    : fmt::format("no job can start on {} ranks or more (--min-ranks)",
                                  *options_.min_ranks);
      if (restarts >= options_.max_restarts) {
        say(fmt::format("{}; giving up after {} restarts (--max-restarts)", failure, restarts));
        return exit_failure;
      }
      // Only a job that cannot even take a step is given time.
      if (log.has_step()) pause = 0ms;
      say(fmt::format("{}; restart {} of {} in {:g} s {}", failure, ++restarts,
                      options_.max_restarts, pause / 1.0s, next_start()));
      if (!signals_.sleep(pause)) break;
      pause = std::clamp(pause * 2, first_pause, longest_pause);
    }
    say("stopped by a signal before the run finished; the next run " + next_start());
    return exit_failure;
  }

 private:
  std::vector<std::string> command() const {
    std::vector<std::string> words = allocation_.mpirun_arguments;
    words.insert(words.begin(), "mpirun");
    words.insert(words.end(), {"-n", std::to_string(allocation_.ranks)});
    words.insert(words.end(), options_.program.begin(), options_.program.end());
    words.insert(words.end(), {"run", options_.topology.file.string()});
    for (const std::string& assignment : choice_ ? choice_->overrides : options_.topology.overrides)
      words.insert(words.end(), {"--set", assignment});
    if (options_.allow_changes) words.emplace_back("--allow-changes");
    return words;
  }

  std::string next_start() const {
    const int64_t step = commands::checkpoint_step(topology_.output.dir);
    const std::string from_disk =
        step > 0 ? fmt::format("resumes from step {}", step)
                 : fmt::format("starts from the beginning, as {}",
                               topology_.checkpoint.every > 0 ? "there is no checkpoint yet"
                                                              : "checkpoint.every = 0");
    return (topology_.checkpoint.snapshot_every > 0 ? "takes the newest snapshot, or else " : "") +
           from_disk;
  }

  /// Null if the host file, which could be read at first, is being rewritten or is gone.
  std::unique_ptr<HostProbe> probe(int least_ranks) const {
    try {
      return std::make_unique<HostProbe>(
          options_.mpirun_arguments, options_.topology.ranks, least_ranks,
          std::min(topology_.supervisor.timeout_seconds, most_probe_seconds));
    } catch (const InputError& error) {
      if (!choice_) throw;
      say(error.what());
      return nullptr;
    }
  }

  struct Choice {
    int ranks = 0;
    std::vector<std::string> overrides;
    std::string layout;
  };

  /// The most ranks, from `most` down to `least`, for which a layout fits.
  Choice choose_layout(int most, int least) const {
    if (most == options_.topology.ranks)
      return {most, options_.topology.overrides, "the topology's own layout"};
    TopologyOptions fewer = options_.topology;
    for (fewer.ranks = most; fewer.ranks >= least; --fewer.ranks) {
      try {
        std::ostringstream layout;
        std::vector<std::string> overrides =
            commands::replanned_overrides(fewer, {.stream = layout});
        return {fewer.ranks, std::move(overrides), layout.str()};
      } catch (const InputError& error) {
        if (fewer.ranks == least) say(error.what());
      }
    }
    return {};
  }

  /// Under --min-ranks, settles where the next job runs. False if it cannot, or after a signal.
  bool find_ranks() {
    if (!options_.min_ranks) return true;
    const std::unique_ptr<HostProbe> hosts = probe(*options_.min_ranks);
    if (!hosts) return false;
    std::optional<Allocation> found;
    while (!(found = hosts->result())) {
      if (SignalQueue::asks_to_stop(signals_.wait(poll_interval))) return !(signalled_ = true);
    }
    if (found->ranks != std::exchange(answering_ranks_, found->ranks) || !choice_) {
      choice_ = choose_layout(found->ranks, *options_.min_ranks);
    }
    if (choice_->ranks == 0) return false;
    found->ranks = choice_->ranks;
    if (found->ranks != allocation_.ranks) {
      say(fmt::format("going on with {} of {} ranks: {}", found->ranks, options_.topology.ranks,
                      choice_->layout));
    }
    if (*found != allocation_) spare_.reset();
    allocation_ = *found;
    return true;
  }

  /// Stops the job, with a checkpoint, once more ranks could run it.
  void look_for_hosts(const MpiJob& job) {
    if (allocation_.ranks == options_.topology.ranks || growing_ || Clock::now() < next_probe_at_)
      return;
    if (!probe_) probe_ = probe(answering_ranks_ + 1);
    const std::optional<Allocation> found = probe_ ? probe_->result() : Allocation{};
    if (!found) return;
    probe_.reset();
    next_probe_at_ = Clock::now() + regrowth_interval;
    if (found->ranks <= answering_ranks_) return;
    Choice larger = choose_layout(answering_ranks_ = found->ranks, allocation_.ranks);
    if (larger.ranks <= allocation_.ranks) return;
    choice_ = std::move(larger);
    say(fmt::format("{} ranks can start again; stopping the job to grow it", choice_->ranks));
    job.pass_on(SIGUSR1);  // Open MPI's mpirun kills the ranks soon after a SIGTERM
    growing_ = true;
  }

  int run_once(StartLog& log) {
    if (spare_ && spare_->exit_status()) spare_.reset();
    if (spare_) spare_->release();
    const std::unique_ptr<MpiJob> job =
        spare_ ? std::move(spare_) : std::make_unique<MpiJob>(command());
    bool wants_spare = !options_.no_spare && options_.max_restarts > 0;
    int stopped_seconds = 0;  // counted, not timed: suspending the launcher too is no failure
    probe_.reset();
    for (auto next_check_at = Clock::now() + 1s; !job->exit_status();) {
      if (const int signal = signals_.wait(poll_interval); SignalQueue::asks_to_stop(signal)) {
        job->pass_on(signal);
        signalled_ = true;
      }
      // Not before the first step, which is the one that a restart is waiting for.
      if (!signalled_ && log.has_step()) {
        if (std::exchange(wants_spare, false)) start_spare();
        look_for_hosts(*job);
      }
      if (Clock::now() < next_check_at) continue;
      next_check_at = Clock::now() + 1s;
      const std::optional<pid_t> stopped = job->stopped_process();
      stopped_seconds = stopped ? stopped_seconds + 1 : 0;
      if (stopped_seconds > topology_.supervisor.timeout_seconds + watchdog_grace_seconds) {
        say(fmt::format("process {} of the job is frozen; ending the job", *stopped));
        return exit_failure;
      }
    }
    return *job->exit_status();
  }

  void start_spare() {
    std::vector<std::string> words = command();
    words.emplace_back("--spare");
    spare_ = std::make_unique<MpiJob>(std::move(words), MpiJob::Kind::Spare);
  }

  const LaunchOptions& options_;
  Topology topology_;
  SignalQueue signals_;
  bool signalled_ = false;

  Allocation allocation_;
  std::unique_ptr<MpiJob> spare_;  // ranks that have loaded LibTorch and started MPI

  int answering_ranks_ = 0;  // at the last probe, whether or not a layout fits so many
  std::optional<Choice> choice_;
  std::unique_ptr<HostProbe> probe_;
  Clock::time_point next_probe_at_;
  bool growing_ = false;
};

}  // namespace

int launch_command(const LaunchOptions& options) {
  if (const std::optional<Launcher> launcher = launcher_of_several()) {
    return launcher->refuse("launch starts all the ranks itself",
                            fmt::format("Run it once, without {}", launcher->name));
  }
  return Launch(options).run();
}

}  // namespace actorpp::cli
