#pragma once

#include <pthread.h>

#include <functional>
#include <set>
#include <string>
#include <thread>

#include "actorpp/error.hpp"
#include "actors/directory.hpp"
#include "actors/job_setup.hpp"
#include "actors/supervisor_watchdog.hpp"
#include "base/overloaded.hpp"

namespace actorpp::actors {

/// Spawn it detached: it writes files.
class SupervisorActor final : public caf::event_based_actor {
 public:
  SupervisorActor(caf::actor_config& config, const JobSetup* setup, const Directory* directory,
                  SupervisorActivity* activity)
      : caf::event_based_actor(config),
        setup_(setup),
        directory_(directory),
        activity_(activity),
        machine_(setup->assignment.topology, setup->placement->layout(), setup->supervision.job),
        export_sources_(setup->supervision.export_sources) {}

  caf::behavior make_behavior() override {
    pthread_setname_np(pthread_self(), "actorpp-super");  // for debuggers and profilers
    return {[this](protocol::Envelope& envelope) { take(envelope); }};
  }

  void on_exit() override { publisher_ = {}; }

 private:
  void take(protocol::Envelope& envelope) {
    const auto* beat = std::get_if<protocol::Heartbeat>(&envelope.message);
    if (beat != nullptr && beat->workers.front().worker == 0) ++activity_->own_heartbeats;
    // Local shards go to the clients by way of here, so that they reach each before the reply.
    const auto* done = std::get_if<protocol::Done>(&envelope.message);
    if (done != nullptr && !tensors_of(envelope.payload).values.empty()) {
      tell_clients(*done, envelope.payload);
    }
    if (done != nullptr && !done->notice.empty() && noticed_.insert(done->notice).second) {
      setup_->supervision.on_warning(done->notice);
    }
    // Files that cannot be read at the run's end are no mistake in its input.
    bool may_refuse = true;
    try {
      for (auto& command : machine_.receive(std::move(envelope.message), directory_->now())) {
        may_refuse = std::holds_alternative<Event>(command);
        activity_->in_long_command = may_take_long(command);
        run(command);
        activity_->in_long_command = false;
      }
    } catch (const std::exception& error) {
      // The machine may have stopped already, so the failure does not go through it.
      using Reason = protocol::Stop::Reason;
      const bool refused = may_refuse && dynamic_cast<const InputError*>(&error) != nullptr;
      tell_clients(protocol::Stop{refused ? Reason::BadInput : Reason::Failed, text_of(error)});
      quit();
    }
  }

  // As long as the disk does, or the report.
  static bool may_take_long(const protocol::Command& command) {
    const auto* event = std::get_if<Event>(&command);
    if (event == nullptr) return !std::holds_alternative<protocol::Envelope>(command);
    return std::holds_alternative<StartEvent>(*event) || std::holds_alternative<EndEvent>(*event);
  }

  void tell_clients(const protocol::Message& message, const protocol::Payload& payload = {}) const {
    for (int rank = 0; rank < setup_->placement->layout().ranks; ++rank) {
      directory_->post({{protocol::Role::Client, rank}, message, payload});
    }
  }

  void run(protocol::Command& command) {
    const Supervision& supervision = setup_->supervision;
    const auto model_folder = [&] { return setup_->assignment.topology.output.dir / "model"; };
    std::visit(
        Overloaded{
            [&](protocol::Envelope& envelope) { directory_->post(std::move(envelope)); },
            [&](Event& event) { supervision.on_event(event); },
            [&](protocol::BeginExport&) { begin_export(model_folder(), supervision.on_warning); },
            [&](protocol::IndexExport& index) { index_export(model_folder(), index.receipts); },
            [&](protocol::FinishExport& finish) {
              finish_export(model_folder(), setup_->placement->model(), export_sources_,
                            finish.step, supervision.on_warning);
            },
            [&](protocol::Abort& abort) {
              directory_->client().abort(abort.text, protocol::Stop::Reason::Stalled);
            },
            [&](protocol::Publish& parts) {
              in_background([this, parts = std::move(parts)] { publish(parts); });
            },
            [&](protocol::KeepBest& best) {
              link_best_checkpoint(setup_->assignment.topology.output.dir, best.step);
            },
            [&](protocol::Retire& older) {
              const int keep = setup_->assignment.topology.checkpoint.keep;
              in_background([this, older, keep] { retire(older.step, keep); });
            }},
        command);
  }

  /// After whatever was given before, and without waiting for it.
  void in_background(std::function<void()> work) {
    publisher_ =
        std::jthread([this, work = std::move(work), last = std::move(publisher_)]() mutable {
          last = {};
          directory_->guard("publishing a checkpoint", work);
        });
  }

  void publish(const protocol::Publish& parts) {
    CheckpointState state = setup_->supervision.checkpoint;
    state.step = parts.progress.step;
    state.updates = parts.progress.updates;
    state.cursor = parts.progress.cursor;
    if (const auto& scale = parts.progress.loss_scale) {
      state.loss_scale.emplace(scale->scale, scale->finite_steps);
    }
    state.best = parts.progress.best;
    const std::filesystem::path& run_dir = setup_->assignment.topology.output.dir;
    std::shared_ptr<const TensorSource>& frozen = export_sources_.frozen;
    std::vector<std::string> receipts = parts.receipts;
    if (frozen)
      receipts.push_back(write_frozen_part(run_dir, state, setup_->placement->model(), *frozen));
    publish_checkpoint(run_dir, state, receipts, export_sources_.companions);
    // The checkpoint that they came from may be deleted next.
    if (frozen) {
      frozen = first_of({open_checkpoint(checkpoint_folder(run_dir, state.step)).tensors,
                         setup_->supervision.export_sources.frozen});
    }
    retire(state.step, parts.keep);
    directory_->post({{protocol::Role::Supervisor}, protocol::Published{}});
  }

  void retire(int64_t step, int keep) const {
    retire_checkpoints(setup_->assignment.topology.output.dir, step, keep,
                       setup_->supervision.on_warning);
  }

  const JobSetup* setup_;
  const Directory* directory_;
  SupervisorActivity* activity_;
  protocol::SupervisorMachine machine_;
  ExportSources export_sources_;  // the publisher's, while a checkpoint is under way
  std::set<std::string> noticed_;
  std::jthread publisher_;
};

}  // namespace actorpp::actors
