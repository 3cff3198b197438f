#include "actors/run_job.hpp"

#include <caf/after.hpp>
#include <caf/scoped_actor.hpp>
#include <chrono>

#include "actors/group_actor.hpp"
#include "actors/stage_actor.hpp"
#include "actors/supervisor_actor.hpp"

namespace actorpp {
namespace {

using namespace actors;
using protocol::Role;

constexpr size_t max_reducing_threads = 4;
constexpr std::chrono::milliseconds stop_poll_interval{25};

protocol::Stop await_stop(const caf::scoped_actor& host, const JobSetup& setup,
                          const Directory& directory) {
  std::optional<protocol::Stop> stop;
  bool interrupted = false;
  while (!stop) {
    if (!interrupted && setup.stop_requested()) {
      interrupted = true;
      directory.post({{Role::Supervisor}, protocol::Interrupt{}});
    }
    host->receive(
        [&](const protocol::Envelope& last) { stop = std::get<protocol::Stop>(last.message); },
        caf::after(stop_poll_interval) >> [] {});
  }
  return *stop;
}

}  // namespace

protocol::Stop run_job(const JobSetup& setup, Transport& transport) {
  const Layout& layout = setup.placement->layout();
  const int rank = transport.rank();
  caf::actor_system_config config;
  caf::actor_system system(use_sleeping_scheduler(
      config, std::min<size_t>(layout.workers_per_rank(), max_reducing_threads)));
  const caf::scoped_actor host(system);
  Directory directory(layout, transport);
  const Directory* shared = &directory;

  std::vector<caf::actor> spawned;
  const auto add = [&](protocol::Address address, const caf::actor& actor) {
    directory.add(address, spawned.emplace_back(actor));
  };
  directory.add({Role::Host, rank}, caf::actor_cast<caf::actor>(host));
  for (int local = 0; local < layout.workers_per_rank(); ++local) {
    const int worker = rank * layout.workers_per_rank() + local;
    directory.add_inbox(worker);
    add({Role::Stage, worker}, system.spawn<StageActor, caf::detached>(&setup, shared, worker));
    add({Role::Group, worker}, system.spawn<GroupActor>(&setup, shared, worker));
  }
  const bool supervises = rank == protocol::supervisor_rank;
  if (supervises)
    add({Role::Supervisor}, system.spawn<SupervisorActor, caf::detached>(&setup, shared));

  // No order may leave before every rank listens, and no Interrupt either.
  transport.listen(directory.listener());
  transport.all_gather({});
  if (supervises) caf::anon_send(spawned.back(), Continue::value);
  protocol::Stop stop = await_stop(host, setup, directory);
  directory.close_inboxes();

  // Every rank listens until all have their Stop.
  transport.all_gather({});
  transport.listen(nullptr);
  for (const caf::actor& actor : spawned) dismiss(actor);
  host->wait_for(spawned);
  return stop;
}

}  // namespace actorpp
