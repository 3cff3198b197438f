#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "actors/client_mailbox.hpp"
#include "actors/job_setup.hpp"
#include "comm/transport.hpp"

namespace actorpp {

namespace actors {
class Directory;
}

/// One rank's actors, as its client sees them. They start and end on a thread of their own, so that
/// ending the job waits for no client, which may be busy elsewhere.
class Job {
 public:
  /// All ranks make one. `ended` runs once the actors are gone, and may destroy the transport.
  Job(const JobSetup& setup, Transport& transport, ClientMailbox& mailbox,
      std::function<void()> ended = {});
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  /// What a client does while it waits. Each may be empty.
  struct Meanwhile {
    std::function<void(const Event&)> on_event;
    const std::atomic<bool>* stop = nullptr;
    std::function<void(const Prediction&)> on_prediction;
    std::function<void(const int64_t&)> on_token;
  };
  struct Answer {
    protocol::Reply reply;
    std::vector<std::pair<int, protocol::Payload>> local_shards;  // with their workers
  };
  /// Every rank makes the same request. If the job ends instead, it throws InputError or RunError.
  Answer call(protocol::Request request, const Meanwhile& meanwhile, std::string note = {});

  /// Ends the job on every rank, where calls then throw `text`. Returns the text of a failure that
  /// no call has thrown, if there was one.
  std::string leave(const std::string& text, bool by_exception = false);

  /// Whether a worker here has stalled and not come back. Nothing that it uses may be destroyed,
  /// and `leave` and the destructor would wait for it.
  bool is_stuck() const { return stuck_; }

 private:
  void run_actors(const JobSetup& setup, Transport& transport, std::promise<void>& listening);
  void tell(protocol::Message message);
  [[noreturn]] void throw_stop(const protocol::Stop& stop);

  int rank_;
  ClientMailbox* mailbox_;
  std::mutex directory_mutex_;
  const actors::Directory* directory_ = nullptr;  // while the actors run
  bool stuck_ = false;
  std::future<void> keeper_;
};

}  // namespace actorpp
