#pragma once

#include "actors/directory.hpp"
#include "actors/run_job.hpp"
#include "engine/payload.hpp"

namespace actorpp::actors {

/// A worker's member of its replica group. It reduces on CAF's pool while the stage computes.
class GroupActor final : public caf::event_based_actor {
 public:
  GroupActor(caf::actor_config& config, const JobSetup* setup, const Directory* directory,
             int worker)
      : caf::event_based_actor(config),
        directory_(directory),
        machine_(worker, setup->placement, tensor_arithmetic()) {}

  caf::behavior make_behavior() override {
    return {[this](protocol::Envelope& envelope) {
      directory_->guard("reducing gradients", [&] {
        for (protocol::Envelope& sent : machine_.receive(std::move(envelope))) {
          directory_->post(std::move(sent));
        }
      });
    }};
  }

 private:
  const Directory* directory_;
  protocol::GroupMachine machine_;
};

}  // namespace actorpp::actors
