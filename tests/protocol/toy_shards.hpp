#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "protocol/stage_machine.hpp"
#include "protocol/term_queue.hpp"
#include "protocol/weight_fetcher.hpp"
#include "tests/protocol/toy_stage.hpp"

namespace actorpp::testing {

/// Takes a toy stage through its tasks as the engine does under ZeRO: in steps, of which any may
/// have to wait for the inbox.
class ToyShards {
 public:
  using Post = std::function<void(protocol::Envelope)>;

  ToyShards(int worker, const protocol::StageMachine& machine, ToyStage& stage, Post post);
  ToyShards(const ToyShards&) = delete;
  ToyShards& operator=(const ToyShards&) = delete;

  /// Each queues its steps. `task` must stay where it is until they are done.
  void begin(const protocol::Order& order);
  void compute(const protocol::Compute& compute, protocol::Task& task);
  void finish(protocol::Task& task);

  void put(protocol::Envelope envelope);
  /// Whether the task's steps are all done.
  bool proceed();

 private:
  using Request = protocol::WeightFetcher::Request;

  const Placement& placement() const { return *machine_->placement(); }
  void then(std::function<void()> deed);
  void offer(bool only_trained);
  void visit(int layer, bool backward, const protocol::Task& task);
  void gather(protocol::Tile tile, std::function<bool()> wanted);
  bool receive(const Request& request);
  void send_terms(int layer, bool last, bool empty);
  /// Whether the term queue has room, or with `all`, is empty.
  bool settle_terms(bool all);

  int worker_;
  const protocol::StageMachine* machine_;
  ToyStage* stage_;
  const Sharding* sharding_;
  Post post_;
  protocol::WeightFetcher fetcher_;
  protocol::TermQueue queue_;

  std::deque<std::function<bool()>> steps_;  // each says whether it is done
  std::map<protocol::Awaited, protocol::Payload> inbox_;
  std::optional<protocol::Awaited> overdue_;
  std::map<int64_t, int64_t> asked_;  // elements, by request
  bool moving_ = false;
};

}  // namespace actorpp::testing
