#include "runtime/session.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <tuple>
#include <utility>

#include "actorpp/mpi.hpp"
#include "comm/local_transport.hpp"
#include "comm/mpi_calls.hpp"
#include "comm/mpi_transport.hpp"
#include "comm/staged_transport.hpp"
#include "device/failure.hpp"

namespace actorpp {
namespace {

// An outcome's first byte.
constexpr char answered = 'a';
constexpr char refused = 'i';
constexpr char failed = 'f';

/// Starting thousands of ranks can take longer than a heartbeat may.
constexpr double least_start_seconds = 120;
/// Added to the timeout while MPI shuts down.
constexpr double ending_seconds = 4;

/// A watchdog for MPI's start and end, which have no heartbeats. It calls `missed` unless it is
/// destroyed in time.
class Deadline {
 public:
  Deadline(double seconds, const std::string& what, const Notify& missed)
      : watcher_([seconds, what, missed](const std::stop_token& stop) {
          std::mutex mutex;
          std::unique_lock lock(mutex);
          std::condition_variable_any().wait_for(lock, stop, std::chrono::duration<double>(seconds),
                                                 [] { return false; });
          if (stop.stop_requested()) return;
          missed(fmt::format("{} took over {} s, so a rank is lost", what, seconds));
        }) {}

 private:
  std::jthread watcher_;
};

MPI_Comm usable_handle(const Communicator& ranks) {
  const auto* handle = std::any_cast<MPI_Comm>(&ranks.handle());
  if (handle == nullptr) {
    throw InputError("this program and actorpp were built with different MPIs; use one for both");
  }
  int started = 0;
  int ended = 0;
  check_mpi(MPI_Initialized(&started));
  check_mpi(MPI_Finalized(&ended));
  if (started == 0 || ended != 0) {
    throw InputError(
        "a Runtime takes a communicator only between MPI_Init_thread and MPI_Finalize");
  }
  int between_groups = 0;
  if (*handle != MPI_COMM_NULL) check_mpi(MPI_Comm_test_inter(*handle, &between_groups));
  if (*handle == MPI_COMM_NULL || between_groups != 0) {
    throw InputError(
        "the communicator is MPI_COMM_NULL or an intercommunicator; make a Runtime only on the "
        "ranks of the group that trains");
  }
  return *handle;
}

void require_thread_level(bool exclusive) {
  int provided = 0;
  check_mpi(MPI_Query_thread(&provided));
  if (provided >= (exclusive ? MPI_THREAD_SERIALIZED : MPI_THREAD_MULTIPLE)) return;
  throw InputError(
      "a Runtime calls MPI from threads of its own, so start MPI with MPI_Init_thread and "
      "MPI_THREAD_MULTIPLE. If nothing else calls MPI while it lives, MPI_THREAD_SERIALIZED and "
      "RuntimeOptions::exclusive_mpi will do");
}

}  // namespace

/// MPI_Finalize starts by deleting MPI_COMM_SELF's attributes, while MPI still works.
class Session::FinalizeHook {
 public:
  explicit FinalizeHook(std::function<void()> hook) : hook_(std::move(hook)) {
    check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key_, nullptr));
    check_mpi(MPI_Comm_set_attr(MPI_COMM_SELF, key_, this));
  }
  FinalizeHook(const FinalizeHook&) = delete;
  FinalizeHook& operator=(const FinalizeHook&) = delete;
  ~FinalizeHook() {
    if (!std::exchange(hook_, nullptr)) return;
    // An attribute that stayed would have MPI_Finalize call a destroyed object.
    if (MPI_Comm_delete_attr(MPI_COMM_SELF, key_) != MPI_SUCCESS) std::terminate();
    MPI_Comm_free_keyval(&key_);  // a failure only leaks the key
  }

 private:
  static int on_delete(MPI_Comm /*self*/, int /*key*/, void* value, void* /*state*/) {
    if (const auto hook = std::exchange(static_cast<FinalizeHook*>(value)->hook_, nullptr)) hook();
    return MPI_SUCCESS;
  }

  std::function<void()> hook_;
  int key_ = MPI_KEYVAL_INVALID;
};

Session::Session(const Communicator& ranks, double timeout_seconds, const RuntimeOptions& options,
                 std::function<void()> finalizing)
    : timeout_seconds_(timeout_seconds),
      notify_([](const std::string&) {}),
      mailbox_(std::make_shared<ClientMailbox>(options.on_lost_rank)),
      lose_([mailbox = mailbox_](const std::string& text) { mailbox->abort(text); }) {
  const MPI_Comm handle = ranks.handle().has_value() ? usable_handle(ranks) : MPI_COMM_NULL;
  if (handle != MPI_COMM_NULL) {
    check_mpi(MPI_Comm_rank(handle, &rank_));
    check_mpi(MPI_Comm_size(handle, &ranks_));
  }
  if (first() && options.on_warning) notify_ = options.on_warning;
  if (ranks_ == 1) {
    transport_ = std::make_unique<LocalTransport>();
    return;
  }
  require_thread_level(options.exclusive_mpi);
  if (finalizing) hook_ = std::make_unique<FinalizeHook>(std::move(finalizing));
  // No deadline on this barrier: a client may take as long as it likes to get here.
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Ibarrier(handle, &request));
  await_mpi(request);
  const Deadline deadline(std::max(timeout_seconds, least_start_seconds), "starting MPI", lose_);
  transport_ = make_mpi_transport(handle, timeout_seconds, lose_);
}

Session::~Session() { close(); }

void Session::close() {
  // Destroying the transport is collective, so it is leaked once a rank is lost.
  if (mailbox_->lost()) std::ignore = transport_.release();
  if (!transport_) return;
  const Deadline deadline(timeout_seconds_ + ending_seconds, "ending MPI", lose_);
  transport_.reset();
}

void Session::together(const std::function<void()>& work) const {
  const std::vector<std::string> outcomes = transport_->gather(outcome_of([&] {
    work();
    return std::string();
  }));
  from_first([&] {
    for (int rank = 0; rank < ranks_; ++rank) answer_in(outcomes[rank], rank);
    return true;
  });
}

void Session::stage_gpu_tensors() {
  transport_ = make_staged_transport(std::move(transport_), lose_);
}

std::string outcome_of(const std::function<std::string()>& work) {
  std::string outcome;
  const std::string failure = failure_in([&] {
    try {
      outcome = answered + work();
    } catch (const InputError& error) {
      outcome = refused + text_of(error);
    }
  });
  return failure.empty() ? outcome : failed + failure;
}

std::string answer_in(const std::string& outcome, int rank) {
  if (outcome.front() == answered) return outcome.substr(1);
  const std::string text = (rank == 0 ? "" : fmt::format("rank {}: ", rank)) + outcome.substr(1);
  if (outcome.front() == refused) throw InputError(text);
  throw RunError(text);
}

}  // namespace actorpp
