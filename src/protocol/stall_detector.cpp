#include "protocol/stall_detector.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace actorpp::protocol {
namespace {

using State = WorkerProgress::State;

constexpr double auto_steps = 10;  // of the longest step, for stall_timeout = "auto"

constexpr double least_connecting_seconds = 120;
constexpr size_t most_named_workers = 4;

}  // namespace

double heartbeat_seconds(const Topology::Supervisor& settings) {
  const double stall_seconds = settings.stall_timeout_seconds.value_or(least_auto_stall_seconds);
  return std::clamp(std::min(settings.timeout_seconds, stall_seconds) / 4, 0.01, 1.0);
}

StallDetector::StallDetector(const Topology::Supervisor& settings, const Layout& layout)
    : settings_(settings),
      workers_per_rank_(layout.workers_per_rank()),
      pipeline_groups_(layout.pipeline_groups()),
      reports_(layout.workers()) {}

void StallDetector::watch(const Order* order) {
  watching_ = order != nullptr && !std::holds_alternative<Prepare>(*order) &&
              !std::holds_alternative<Export>(*order) &&
              !std::holds_alternative<SetOffload>(*order);
  const auto* train = std::get_if<Train>(order);
  step_ = train != nullptr ? std::optional(train->step) : std::nullopt;
  quiet_seconds_ = 0;
}

std::optional<std::string> StallDetector::receive(const Heartbeat& heartbeat, double now) {
  // The first rank's beats are the clock. A long gap means that this rank was suspended itself.
  const double interval = heartbeat_seconds(settings_);
  const bool ticks = heartbeat.workers.front().worker == 0;
  if (ticks) quiet_seconds_ += std::min(now - reports_.front().heard_at, 2 * interval);
  for (const WorkerProgress& progress : heartbeat.workers) {
    Report& report = reports_.at(progress.worker);
    if (progress.counter != report.progress.counter) quiet_seconds_ = 0;
    report = {progress, now};
  }
  if (!ticks || !watching_) return std::nullopt;

  // A rank that has gone silent is most likely lost, which the transport reports first.
  const auto is_silent = [&](const Report& each) { return now - each.heard_at > 3 * interval; };
  const bool may_be_lost = quiet_seconds_ < 2 * settings_.timeout_seconds + 2 * interval;
  if (may_be_lost && std::ranges::any_of(reports_, is_silent)) return std::nullopt;

  State suspect = State::WaitingForMessage;
  for (const Report& each : reports_) suspect = std::min(suspect, each.progress.state);
  const std::string when = step_ ? fmt::format(" in step {}", *step_) : "";
  // With nobody computing, no slow worker can be what NCCL waits for.
  // NCCL connects at a first use, which takes long in a large job.
  const bool connects = suspect == State::ConnectingNccl;
  const double nccl_limit =
      std::max(settings_.timeout_seconds, connects ? least_connecting_seconds : 0);
  if ((connects || suspect == State::WaitingForNccl) && quiet_seconds_ >= nccl_limit) {
    return fmt::format(
        "an NCCL operation{} did not end within {:g} s: {}; raise supervisor.timeout if it is only "
        "slow\nNCCL_DEBUG=INFO tells more, and parallel.transport = \"mpi\" does without NCCL",
        when, nccl_limit, describe_workers(suspect));
  }
  const double limit = settings_.stall_timeout_seconds.value_or(
      std::max(least_auto_stall_seconds, auto_steps * longest_step_));
  if (quiet_seconds_ < limit) return std::nullopt;
  return fmt::format(
      "no worker has made progress{} for {:g} s: {}; raise supervisor.stall_timeout if it is only "
      "slow",
      when, limit, describe_workers(suspect));
}

std::string StallDetector::describe_workers(State state) const {
  std::vector<std::string> texts;
  for (const auto& [progress, heard_at] : reports_) {
    if (progress.state != state) continue;
    texts.push_back(fmt::format(
        "rank {} (stage {}) is stuck in {}{}", progress.worker / workers_per_rank_,
        progress.worker / pipeline_groups_, describe(progress.instruction),
        progress.layer >= 0 ? fmt::format(", at layer {}", progress.layer) : std::string()));
  }
  if (texts.empty()) return "a message between the workers and the supervisor is missing";
  if (const size_t count = texts.size(); count > most_named_workers) {
    texts.resize(most_named_workers);
    texts.push_back(fmt::format("and so are {} more workers", count - most_named_workers));
  }
  return fmt::format("{}", fmt::join(texts, ", "));
}

}  // namespace actorpp::protocol
