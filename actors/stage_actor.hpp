#pragma once

#include <pthread.h>

#include <optional>

#include "actors/directory.hpp"
#include "actors/job_setup.hpp"
#include "engine/worker.hpp"

namespace actorpp::actors {

/// Spawn it detached: LibTorch keeps its settings by thread, and an action may take minutes.
class StageActor final : public caf::event_based_actor {
 public:
  StageActor(caf::actor_config& config, const JobSetup* setup, const Directory* directory,
             int worker)
      : caf::event_based_actor(config), directory_(directory), spin_(directory->spin()) {
    Directory::Shared& shared = directory->shared(worker);
    worker_.emplace(
        setup->assignment, setup->placement, worker,
        WorkerContext{[directory](protocol::Envelope sent) { directory->post(std::move(sent)); },
                      [directory] { return directory->now(); },
                      [directory](const std::string& text) { directory->abort(text); },
                      &shared.inbox, &shared.monitor, shared.group_stream.get(),
                      setup->placement->layout().barrier},
        shared.tracker);
  }

  caf::behavior make_behavior() override {
    pthread_setname_np(pthread_self(), "actorpp-stage");  // for debuggers and profilers
    return {[this](protocol::Envelope& envelope) {
              directory_->guard("a stage", [&] { worker_->receive(std::move(envelope)); });
              if (!working_) work();
            },
            [this](Continue) { work(); }};
  }

  void on_exit() override { worker_.reset(); }

 private:
  // One instruction at a time, so that a failure elsewhere need not wait for the whole step.
  void work() {
    working_ = false;
    directory_->guard("a stage", [&] { working_ = worker_->work(); });
    if (working_) return poke(*this);
    // Between orders the core is better left to the groups and the supervisor.
    if (worker_->has_order() && !has_mail(*this)) spin_([this] { return has_mail(*this); });
  }

  const Directory* directory_;
  AdaptiveSpin spin_;
  std::optional<Worker> worker_;
  bool working_ = false;
};

}  // namespace actorpp::actors
