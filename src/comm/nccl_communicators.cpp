#include "comm/nccl_communicators.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <future>
#include <stdexcept>

#include "comm/mpi_node.hpp"
#include "device/failure.hpp"

namespace actorpp {
namespace {

using namespace std::chrono_literals;

constexpr auto watch_interval = 100ms;
constexpr auto abort_timeout = 3s;
constexpr double launch_spin_seconds = 100e-6;

std::string communicator_name(GroupKind kind) {
  constexpr std::array names = {
      "tensor-parallel",           "context-parallel", "data-parallel",       "pipeline",
      "inter-group data-parallel", "expert-parallel",  "expert data-parallel"};
  return fmt::format("NCCL's {} communicator", names.at(static_cast<size_t>(kind)));
}

std::string with_advice(const std::string& problem) {
  return problem +
         "\nNCCL_DEBUG=INFO tells more, and parallel.transport = \"mpi\" does without NCCL";
}

}  // namespace

NcclCommunicators::NcclCommunicators(Nccl& nccl, const WorkerContext& context)
    : nccl_(nccl),
      context_(context),
      watchdog_([this](const std::stop_token& stop) { watch(stop); }) {}

// Every kernel has ended by a job's orderly end, and an abort, unlike a destroy, waits for no peer.
// NOLINTNEXTLINE(bugprone-exception-escape): only starting a thread can throw
NcclCommunicators::~NcclCommunicators() {
  watchdog_ = {};
  abort_all();
}

void NcclCommunicators::open(const GroupSpec& group, const std::string& id, at::Device device,
                             double seconds) {
  const auto begin = [&](Communicator& made) {
    made.stream = device_of(device).make_stream(Device::Priority::Transfer);
    made.handle = nccl_.open(id, group.rank, group.size());
  };
  if (call(group.id.kind, begin, seconds)) return;
  throw std::runtime_error(with_advice(fmt::format(
      "opening {} did not end within {:g} s; raise supervisor.timeout if it is only slow",
      communicator_name(group.id.kind), seconds)));
}

// The first call for a peer waits until that peer connects, and the stall detector watches that.
DeviceEventPtr NcclCommunicators::launch(
    GroupKind kind, const std::function<void(Nccl&, Nccl::Communicator, Stream&)>& call) {
  using State = ProgressMonitor::State;
  context_.monitor->set_state(State::ConnectingNccl);
  this->call(kind, [&](Communicator& each) { call(nccl_, each.handle, *each.stream); }, HUGE_VAL);
  context_.monitor->set_state(State::Running);
  DeviceEventPtr end = stream(kind).record_event();
  context_.monitor->launched(end, State::WaitingForNccl);
  return end;
}

bool NcclCommunicators::call(GroupKind kind, const std::function<void(Communicator&)>& begin,
                             double seconds) {
  const double start = steady_seconds();
  for (bool begun = false;; begun = true) {
    {
      const std::scoped_lock lock(calls_);
      if (aborted_) throw JobEnded();
      Communicator& communicator = communicators_[kind];
      bool ready = false;
      const std::string error = failure_in([&] {
        if (!begun) begin(communicator);
        ready = nccl_.ready(communicator.handle);
      });
      if (ready) return true;
      if (!error.empty()) {
        throw std::runtime_error(with_advice(communicator_name(kind) + " failed: " + error));
      }
    }
    const double waited = steady_seconds() - start;
    if (waited > seconds) return false;
    // NCCL launches on a thread of its own, and sooner than the shortest sleep would end.
    const double pause = waited < launch_spin_seconds ? 0 : poll_pause_seconds(waited);
    std::this_thread::sleep_for(std::chrono::duration<double>(pause));
    std::this_thread::yield();
  }
}

void NcclCommunicators::watch(const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any never;
  bool had_ended = false;
  while (!never.wait_for(lock, stop, watch_interval, [&] { return stop.stop_requested(); })) {
    // One interval late, so that the peers know of the end before an abort shows them an error.
    if (std::exchange(had_ended, context_.inbox->closed())) {
      if (context_.monitor->host().state == ProgressMonitor::State::Idle) return;
      if (!abort_all()) context_.abort("NCCL's communicators could not be aborted");
      return;
    }
    if (const std::string error = had_ended ? "" : find_error(); !error.empty()) {
      abort_all();
      return context_.abort(with_advice(error));
    }
  }
}

std::string NcclCommunicators::find_error() {
  const std::unique_lock lock(calls_, watch_interval);
  if (!lock || aborted_) return {};
  for (const auto& [kind, communicator] : communicators_) {
    if (communicator.handle == nullptr) continue;
    const std::string error = failure_in([&] { nccl_.ready(communicator.handle); });
    if (!error.empty()) return communicator_name(kind) + " failed: " + error;
  }
  return {};
}

// An abort may wait for another communicator's kernel, or for a dead peer. So all go at once, and
// nobody waits long for them. NCCL forbids an abort during another call.
bool NcclCommunicators::abort_all() {
  if (aborted_.exchange(true)) return true;
  const auto deadline = std::chrono::steady_clock::now() + abort_timeout;
  const std::unique_lock lock(calls_, deadline);
  if (!lock) return false;
  std::vector<std::future<void>> aborts;
  for (const auto& [kind, communicator] : communicators_) {
    if (communicator.handle == nullptr) continue;
    std::packaged_task<void()> abort(
        [&nccl = nccl_, handle = communicator.handle] { nccl.abort(handle); });
    aborts.push_back(abort.get_future());
    std::thread(std::move(abort)).detach();
  }
  return std::ranges::all_of(aborts, [&](const std::future<void>& abort) {
    return abort.wait_until(deadline) == std::future_status::ready;
  });
}

}  // namespace actorpp
