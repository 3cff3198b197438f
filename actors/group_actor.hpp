#pragma once

#include "actors/directory.hpp"
#include "actors/job_setup.hpp"
#include "engine/payload.hpp"

namespace actorpp::actors {

/// A worker's member of its replica group. It reduces on CAF's pool while the stage computes.
class GroupActor final : public caf::event_based_actor {
 public:
  GroupActor(caf::actor_config& config, const JobSetup* setup, const Directory* directory,
             int worker)
      : caf::event_based_actor(config),
        directory_(directory),
        doing_("stage " + std::to_string(setup->placement->layout().stage_of(worker)) +
               ", reducing gradients"),
        stream_(device_of(directory->device_of({protocol::Role::Group, worker}))
                    .make_stream(Device::Priority::Transfer)),
        arithmetic_(make_tensor_arithmetic(directory->device_of({protocol::Role::Group, worker}),
                                           *stream_)),
        machine_(worker, setup->placement, *arithmetic_) {}

  caf::behavior make_behavior() override {
    return {[this](protocol::Envelope& envelope) {
      directory_->guard(doing_, [&] {
        stream_->enter();  // the pool may run each message on another thread
        for (protocol::Envelope& sent : machine_.receive(std::move(envelope))) {
          directory_->post(std::move(sent));
        }
      });
    }};
  }

 private:
  const Directory* directory_;
  std::string doing_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<protocol::Arithmetic> arithmetic_;
  protocol::GroupMachine machine_;
};

}  // namespace actorpp::actors
