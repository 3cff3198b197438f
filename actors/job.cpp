#include "actors/job.hpp"

#include <fmt/format.h>

#include <caf/scoped_actor.hpp>
#include <chrono>

#include "actorpp/error.hpp"
#include "actors/group_actor.hpp"
#include "actors/snapshot_actor.hpp"
#include "actors/stage_actor.hpp"
#include "actors/supervisor_actor.hpp"

namespace actorpp {
namespace {

using namespace actors;
using protocol::Envelope;
using protocol::Role;
using protocol::Stop;

constexpr size_t max_reducing_threads = 4;
constexpr std::chrono::milliseconds stop_poll_interval{25};
constexpr std::chrono::seconds stuck_worker_timeout{2};

void spawn_actors(caf::actor_system& system, const JobSetup& setup, int rank, Directory& directory,
                  SupervisorActivity& activity, std::vector<caf::actor>& spawned) {
  const Directory* shared = &directory;
  const auto add = [&](protocol::Address address, const caf::actor& actor) {
    directory.add(address, spawned.emplace_back(actor));
  };
  const int workers = setup.placement->layout().workers_per_rank();
  for (int worker = rank * workers; worker < (rank + 1) * workers; ++worker) {
    directory.add_worker(worker);
    add({Role::Stage, worker}, system.spawn<StageActor, caf::detached>(&setup, shared, worker));
    add({Role::Group, worker}, system.spawn<GroupActor>(&setup, shared, worker));
  }
  if (setup.assignment.snapshots) {
    add({Role::Snapshots, rank}, system.spawn<SnapshotActor, caf::detached>(&setup, shared));
  }
  if (rank == protocol::supervisor_rank) {
    add({Role::Supervisor},
        system.spawn<SupervisorActor, caf::detached>(&setup, shared, &activity));
  }
}

/// Waits for all ranks, and stops this one if any has a `problem`. A lost rank ends the wait.
void meet(Transport& transport, ClientMailbox& mailbox, const std::string& problem = {}) {
  if (mailbox.lost()) return;
  const std::string failure = failure_in([&] {
    std::vector<std::string> problems = transport.gather(problem);
    std::erase(problems, "");
    const std::string first = transport.broadcast(problems.empty() ? "" : problems.front());
    if (!first.empty()) throw RunError(first);
  });
  if (!failure.empty()) mailbox.put({.message = Stop{Stop::Reason::Failed, failure}});
}

}  // namespace

Job::Job(const JobSetup& setup, Transport& transport, ClientMailbox& mailbox,
         std::function<void()> ended)
    : rank_(transport.rank()), mailbox_(&mailbox) {
  std::promise<void> promise;
  const std::future<void> listening = promise.get_future();
  keeper_ = std::async(std::launch::async, [this, &setup, &transport, promise = std::move(promise),
                                            ended = std::move(ended)]() mutable {
    run_actors(setup, transport, promise);
    if (ended) ended();
  });
  listening.wait();
}

// NOLINTNEXTLINE(bugprone-exception-escape): a rank that cannot say it leaves must not go on
Job::~Job() { leave(fmt::format("rank {} has left the job", rank_)); }

void Job::run_actors(const JobSetup& setup, Transport& transport, std::promise<void>& listening) {
  const Layout& layout = setup.placement->layout();
  SupervisorActivity activity;
  caf::actor_system_config config;
  caf::actor_system system(use_sleeping_scheduler(
      config, std::min<size_t>(layout.workers_per_rank(), max_reducing_threads)));
  Directory directory(layout, transport, *mailbox_,
                      setup.assignment.topology.train.threads.value_or(1));
  const auto open_to_client = [this](const Directory* open) {
    const std::scoped_lock lock(directory_mutex_);
    directory_ = open;
  };
  std::vector<caf::actor> spawned;
  const std::string problem =
      failure_in([&] { spawn_actors(system, setup, rank_, directory, activity, spawned); });

  // No message may leave before every rank listens.
  transport.listen(directory.listener());
  meet(transport, *mailbox_, problem.empty() ? "" : fmt::format("rank {}: {}", rank_, problem));
  if (problem.empty()) open_to_client(&directory);
  listening.set_value();

  const std::chrono::duration<double> interval(
      protocol::heartbeat_seconds(setup.assignment.topology.supervisor));
  std::jthread watchdog;
  if (rank_ == protocol::supervisor_rank) {
    watchdog = watch_supervisor(activity, setup.assignment.topology.supervisor, *mailbox_);
  }
  while (!mailbox_->stops_within(interval)) {
    directory.post({{Role::Supervisor}, directory.heartbeat()});
  }
  watchdog = {};
  const Stop stop = mailbox_->await_stop();
  open_to_client(nullptr);
  directory.close_inboxes();
  // Only the supervisor's rank watches all others.
  if (stop.reason >= Stop::Reason::Lost && rank_ == protocol::supervisor_rank) {
    for (int rank = 1; rank < layout.ranks; ++rank) directory.post({{Role::Client, rank}, stop});
  }
  // Every rank listens until all have their Stop.
  meet(transport, *mailbox_);
  transport.listen(nullptr);
  for (const caf::actor& actor : spawned) dismiss(actor);
  caf::scoped_actor(system)->wait_for(spawned);
  if (const auto& snapshots = setup.assignment.snapshots; snapshots && stop.frees_snapshots) {
    snapshots->folder.remove();
    if (rank_ == protocol::supervisor_rank) disown_snapshots(setup.assignment.topology.output.dir);
  }
}

Job::Answer Job::call(protocol::Request request, const Meanwhile& meanwhile, std::string note) {
  tell(protocol::Call{rank_, std::move(request), meanwhile.on_event != nullptr, std::move(note),
                      meanwhile.on_prediction != nullptr, meanwhile.on_token != nullptr});
  bool interrupted = false;
  const auto pass_on_stop = [&] {
    if (meanwhile.stop == nullptr || !*meanwhile.stop || std::exchange(interrupted, true)) return;
    tell(protocol::Interrupt{rank_});
  };
  for (Answer answer;;) {
    pass_on_stop();
    std::optional<Envelope> envelope = mailbox_->take(stop_poll_interval);
    if (!envelope) continue;
    protocol::Message& message = envelope->message;
    if (const auto* stop = std::get_if<Stop>(&message)) throw_stop(*stop);
    if (auto* reply = std::get_if<protocol::Reply>(&message)) {
      answer.reply = std::move(*reply);
      return answer;
    }
    if (const auto* done = std::get_if<protocol::Done>(&message)) {
      answer.local_shards.emplace_back(done->worker, std::move(envelope->payload));
      continue;
    }
    const std::string failure = failure_in([&] {
      if (const auto* predictions = std::get_if<protocol::Predictions>(&message)) {
        std::ranges::for_each(predictions->samples, meanwhile.on_prediction);
      } else if (const auto* generated = std::get_if<protocol::Generated>(&message)) {
        meanwhile.on_token(generated->token);
      } else if (meanwhile.on_event) {
        meanwhile.on_event(std::get<protocol::News>(message).event);
      }
    });
    if (!failure.empty()) {
      tell(protocol::Failure{false, fmt::format("rank {}, in a callback: {}", rank_, failure)});
      throw_stop(mailbox_->await_stop());
    }
    pass_on_stop();  // before the next step is let go
    tell(protocol::Heard{});
  }
}

std::string Job::leave(const std::string& text, bool by_exception) {
  if (!keeper_.valid()) return {};
  tell(protocol::Leave{text, by_exception});
  keeper_.get();
  const Stop stop = mailbox_->await_stop();
  return stop.reason == Stop::Reason::Left ? "" : stop.text;
}

void Job::tell(protocol::Message message) {
  const std::scoped_lock lock(directory_mutex_);
  if (directory_ != nullptr) directory_->post({{Role::Supervisor}, std::move(message)});
}

// The actors are gone first, so that none is in the user's code when the exception arrives.
void Job::throw_stop(const Stop& stop) {
  stuck_ = stop.reason == Stop::Reason::Stalled && keeper_.valid() &&
           keeper_.wait_for(stuck_worker_timeout) != std::future_status::ready;
  if (keeper_.valid() && !stuck_) keeper_.get();
  if (stop.reason == Stop::Reason::BadInput) throw InputError(stop.text);
  throw RunError(stop.text);
}

}  // namespace actorpp
