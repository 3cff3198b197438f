#pragma once

#include <ATen/Parallel.h>

#include <optional>

#include "actors/directory.hpp"
#include "actors/run_job.hpp"
#include "engine/worker.hpp"

namespace actorpp::actors {

/// Spawn it detached: LibTorch keeps its settings by thread, and an action may take minutes.
class StageActor final : public caf::event_based_actor {
 public:
  StageActor(caf::actor_config& config, const JobSetup* setup, const Directory* directory,
             int worker)
      : caf::event_based_actor(config),
        directory_(directory),
        worker_(std::in_place, setup->assignment, setup->placement, worker,
                Outlet{[directory](protocol::Envelope sent) { directory->post(std::move(sent)); },
                       [directory] { return directory->now(); }, &directory->inbox(worker)}) {}

  caf::behavior make_behavior() override {
    at::init_num_threads();
    return {[this](protocol::Envelope& envelope) {
              directory_->guard("a stage", [&] { worker_->receive(std::move(envelope)); });
              if (!working_) work();
            },
            [this](Continue) { work(); }};
  }

  void on_exit() override { worker_.reset(); }

 private:
  // One task at a time, so that a failure elsewhere need not wait for the whole step.
  void work() {
    working_ = false;
    directory_->guard("a stage", [&] { working_ = worker_->work(); });
    if (working_) poke(*this);
  }

  const Directory* directory_;
  std::optional<Worker> worker_;
  bool working_ = false;
};

}  // namespace actorpp::actors
