#pragma once

#include <thread>

#include "actorpp/error.hpp"
#include "actors/directory.hpp"
#include "actors/job_setup.hpp"
#include "protocol/overloaded.hpp"

namespace actorpp::actors {

/// Spawn it detached: it writes files.
class SupervisorActor final : public caf::event_based_actor {
 public:
  SupervisorActor(caf::actor_config& config, const JobSetup* setup, const Directory* directory)
      : caf::event_based_actor(config),
        setup_(setup),
        directory_(directory),
        machine_(setup->assignment.topology, setup->placement->layout(), setup->supervision.job) {}

  caf::behavior make_behavior() override {
    return {[this](protocol::Envelope& envelope) { take(envelope); }};
  }

  void on_exit() override { publisher_ = {}; }

 private:
  void take(protocol::Envelope& envelope) {
    // An excerpt goes to the hosts by way of here, so that it reaches each before the reply.
    const auto* done = std::get_if<protocol::Done>(&envelope.message);
    if (done != nullptr && !cargo_of(envelope.payload).values.empty()) {
      tell_hosts(*done, envelope.payload);
    }
    // Files that cannot be read at the run's end are no mistake in its input.
    bool may_refuse = true;
    try {
      for (auto& command : machine_.receive(std::move(envelope.message), directory_->now())) {
        may_refuse = std::holds_alternative<Event>(command);
        run(command);
      }
    } catch (const std::exception& error) {
      // The machine may have stopped already, so the failure does not go through it.
      using Reason = protocol::Stop::Reason;
      const bool refused = may_refuse && dynamic_cast<const InputError*>(&error) != nullptr;
      tell_hosts(protocol::Stop{refused ? Reason::BadInput : Reason::Failed, text_of(error)});
      quit();
    }
  }

  void tell_hosts(const protocol::Message& message, const protocol::Payload& payload = {}) const {
    for (int rank = 0; rank < setup_->placement->layout().ranks; ++rank) {
      directory_->post({{protocol::Role::Host, rank}, message, payload});
    }
  }

  void run(protocol::Command& command) {
    const Supervision& supervision = setup_->supervision;
    const auto model_folder = [&] { return setup_->assignment.topology.output.dir / "model"; };
    std::visit(
        Overloaded{[&](protocol::Envelope& envelope) { directory_->post(std::move(envelope)); },
                   [&](Event& event) { supervision.on_event(event); },
                   [&](protocol::BeginExport&) { begin_export(model_folder()); },
                   [&](protocol::FinishExport&) {
                     finish_export(model_folder(), setup_->placement->model(),
                                   supervision.export_sources);
                   },
                   [&](protocol::Publish& parts) {
                     publisher_ = std::jthread([this, parts = std::move(parts)] {
                       directory_->guard("publishing a checkpoint", [&] { publish(parts); });
                     });
                   }},
        command);
  }

  void publish(const protocol::Publish& parts) const {
    const Topology& topology = setup_->assignment.topology;
    CheckpointState state = setup_->supervision.checkpoint;
    state.step = parts.progress.step;
    state.updates = parts.progress.updates;
    state.cursor = parts.progress.cursor;
    publish_checkpoint(
        topology.output.dir, state, parts.receipts, setup_->supervision.export_sources,
        parts.delete_old ? topology.checkpoint.keep : std::numeric_limits<int>::max());
    directory_->post({{protocol::Role::Supervisor}, protocol::Published{}});
  }

  const JobSetup* setup_;
  const Directory* directory_;
  protocol::SupervisorMachine machine_;
  std::jthread publisher_;
};

}  // namespace actorpp::actors
