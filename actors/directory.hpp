#pragma once

#include <cmath>
#include <map>
#include <memory>
#include <utility>

#include "actors/adaptive_spin.hpp"
#include "actors/caf_glue.hpp"
#include "actors/client_mailbox.hpp"
#include "comm/backend.hpp"
#include "device/failure.hpp"
#include "device/threads.hpp"
#include "protocol/messages.hpp"
#include "zero/memory_tracker.hpp"

namespace actorpp::actors {

/// One rank's actors by address. It is filled before the first message, and only read after.
/// Messages are routed on the sender's thread, as waking another would cost more than sending does.
class Directory {
 public:
  /// What a worker shares with other threads.
  struct Shared {
    explicit Shared(AdaptiveSpin spin) : inbox(spin) {}
    Inbox inbox;
    ProgressMonitor monitor;
    MemoryTracker tracker;
    std::unique_ptr<Stream> group_stream;
  };

  Directory(const Layout& layout, Transport& transport, ClientMailbox& client, int threads)
      : layout_(&layout), transport_(&transport), client_(&client), threads_(threads) {}

  void add(protocol::Address address, caf::actor actor) {
    actors_[{address.role, address.index}] = std::move(actor);
  }
  void add_worker(int worker) {
    workers_.try_emplace(worker, spin()).first->second.group_stream =
        device_of(at::Device(layout_->devices[worker])).make_stream(Device::Priority::Transfer);
  }
  Shared& shared(int worker) const { return workers_.at(worker); }
  ClientMailbox& client() const { return *client_; }
  AdaptiveSpin spin() const { return {*transport_, layout_->workers_per_rank()}; }

  /// Ends every wait within an instruction.
  void close_inboxes() const {
    for (auto& [worker, shared] : workers_) shared.inbox.close();
  }

  protocol::Heartbeat heartbeat() const {
    using State = ProgressMonitor::State;
    protocol::Heartbeat heartbeat;
    for (auto& [worker, shared] : workers_) {
      protocol::WorkerProgress& each = heartbeat.workers.emplace_back(shared.monitor.progress());
      each.worker = worker;
      if (each.state == State::Running && shared.inbox.is_awaited()) {
        each.state = State::WaitingForMessage;
      }
    }
    return heartbeat;
  }

  /// Takes what other ranks send.
  Transport::Listener listener() const {
    return [this](Parcel parcel) {
      protocol::Envelope envelope = from_parcel(std::move(parcel));
      const TensorPayload& tensors = tensors_of(envelope.payload);
      if (!tensors.header.empty()) envelope.sent_at = now();  // the GPU has only now written them
      // A shard for a GPU stays in the host's memory until it is needed.
      const auto* shard = std::get_if<protocol::Shard>(&envelope.message);
      if (shard != nullptr && tensors.header.empty() && !tensors.values.empty()) {
        using Kind = MemoryTracker::Kind;
        shared(envelope.to.index)
            .tracker.note(shard->holds_weights ? Kind::Parameters : Kind::Gradients,
                          tensors.values.begin()->tensor);
      }
      forward(std::move(envelope));
    };
  }

  /// To an actor on any rank.
  void post(protocol::Envelope envelope) const {
    const protocol::Address to = envelope.to;
    // What a device has yet to compute is not on its way, so waiting for it is no transfer time.
    const bool on_gpu = to.role != protocol::Role::Group && tensors_of(envelope.payload).ready;
    envelope.sent_at = on_gpu ? HUGE_VAL : now();
    if (const int rank = protocol::rank_of(to, *layout_); rank != transport_->rank()) {
      return transport_->send(rank, to_parcel(envelope));
    }
    if (on_gpu) {
      envelope.payload = prefetched(envelope.payload, at::Device(layout_->devices[to.index]));
    }
    forward(std::move(envelope));
  }

  /// Runs `work` with a worker's threads. An exception goes to the supervisor with its text, which
  /// CAF would drop.
  template <class Work>
  void guard(std::string_view actor, const Work& work) const {
    const std::string failure = failure_in([&] {
      use_threads_here(threads_);
      work();
    });
    if (failure.empty()) return;
    post({{protocol::Role::Supervisor},
          protocol::Failure{false, "rank " + std::to_string(transport_->rank()) + ", " +
                                       std::string(actor) + ": " + failure}});
  }

  /// Ends a job that cannot end in order. The other ranks hear of it if this process lives on.
  void abort(const std::string& problem) const {
    const std::string text = "rank " + std::to_string(transport_->rank()) + ": " + problem;
    client_->abort(text);
    post({{protocol::Role::Client, protocol::supervisor_rank},
          protocol::Stop{protocol::Stop::Reason::Lost, text}});
  }

  double now() const { return transport_->now(); }

 private:
  void forward(protocol::Envelope envelope) const {
    const protocol::Address to = envelope.to;
    if (to.role == protocol::Role::Client) return client_->put(std::move(envelope));
    if (to.role == protocol::Role::Inbox) {
      return shared(to.index).inbox.put(std::get<protocol::Awaited>(envelope.message),
                                        std::move(envelope.payload));
    }
    deliver(actors_.at({to.role, to.index}), std::move(envelope));
  }

  const Layout* layout_;
  Transport* transport_;
  ClientMailbox* client_;
  int threads_;
  std::map<std::pair<protocol::Role, int>, caf::actor> actors_;
  mutable std::map<int, Shared> workers_;
};

}  // namespace actorpp::actors
