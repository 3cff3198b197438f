#pragma once

#include <functional>
#include <optional>
#include <string>
#include <thread>

#include "engine/engine.hpp"
#include "engine/feed.hpp"
#include "protocol/stage_machine.hpp"

namespace actorpp {

/// How an actor's work reaches the rest of the job. Both are safe on any thread.
struct Outlet {
  std::function<void(protocol::Envelope)> post;
  std::function<double()> now;
};

/// Carries out a stage machine's tasks with an engine.
class Worker {
 public:
  Worker(const Assignment& assignment, std::shared_ptr<const Placement> placement, int index,
         Outlet outlet);

  void receive(protocol::Envelope envelope) { machine_.receive(std::move(envelope)); }
  /// Runs one task, if one is ready, and says whether it did. A failure goes to the supervisor,
  /// and nothing runs after it.
  bool work();

 private:
  Values perform(const protocol::Order& order, protocol::Task& task);
  Values perform(const protocol::Compute& compute, protocol::Task& task);
  Values perform(const protocol::Give& give, protocol::Task& task);
  Values perform(const protocol::Take& take, protocol::Task& task);
  Values perform(const protocol::Finish& finish, protocol::Task& task);

  Values forward(const Action& action, Values inputs);
  void save(int64_t step);
  void export_weights();
  void report(const std::string& doing, const std::exception& error, bool bad_input = false) const;
  std::string describe(const protocol::Task& task) const;
  const Layout& layout() const { return machine_.placement()->layout(); }

  const Assignment* assignment_;
  int index_;
  int stage_;
  int replica_;
  Outlet outlet_;
  protocol::StageMachine machine_;
  Engine engine_;
  bool failed_ = false;

  protocol::Order order_;
  Context context_;
  std::optional<Feed> feed_;
  protocol::Done done_;
  double idle_since_ = 0;

  std::jthread checkpoint_writer_;  // last, so that it ends before what it uses
};

}  // namespace actorpp
