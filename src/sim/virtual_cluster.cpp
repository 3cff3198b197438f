#include "sim/virtual_cluster.hpp"

#include <algorithm>
#include <cmath>

#include "protocol/messages.hpp"

namespace actorpp {

using protocol::Address;
using protocol::Envelope;
using protocol::Role;

VirtualCluster::VirtualCluster(const Topology& topology,
                               const std::shared_ptr<const Placement>& placement, protocol::Job job,
                               VirtualWork& work, Disturbance disturbance,
                               const protocol::Request& request, Backend backend)
    : placement_(placement),
      work_(work),
      disturbance_(disturbance),
      random_(disturbance.seed),
      supervisor_(topology, placement->layout(), std::move(job)) {
  workers_.reserve(placement->layout().workers());
  for (int worker = 0; worker < placement->layout().workers(); ++worker) {
    workers_.push_back({{worker, placement, {}, backend}, protocol::GroupMachine(worker)});
  }
  at(0, [this, request] {
    for (int rank = 0; rank < placement_->layout().ranks; ++rank) {
      obey(supervisor_.receive(protocol::Call{rank, request}, now_));
    }
  });
}

bool VirtualCluster::advance() {
  if (pending_.empty()) return false;
  std::ranges::pop_heap(pending_, [](const auto& a, const auto& b) { return a > b; });
  const Pending next = std::move(pending_.back());
  pending_.pop_back();
  now_ = next.time;
  next.event();
  return true;
}

void VirtualCluster::at(double time, std::function<void()> event) {
  pending_.push_back({time, sequence_++, std::move(event)});
  std::ranges::push_heap(pending_, [](const auto& a, const auto& b) { return a > b; });
}

void VirtualCluster::after(double seconds, std::function<void()> event) {
  at(now_ + seconds, std::move(event));
}

void VirtualCluster::send(Address from, Envelope envelope) {
  const std::pair ranks(protocol::rank_of(from, placement_->layout()),
                        protocol::rank_of(envelope.to, placement_->layout()));
  double arrival = now_ + work_.travel_seconds(from, envelope);
  if (std::isinf(arrival)) return;
  if (disturbance_.max_delay_seconds > 0) {
    // Cubed, so that most messages are prompt and a few are far behind.
    const double chance = static_cast<double>(random_() >> 11) * 0x1p-53;
    arrival += disturbance_.max_delay_seconds * chance * chance * chance;
    if (!disturbance_.reorder) {
      double& last = last_arrival_[ranks];
      arrival = last = std::max(last, arrival);
    }
  }
  // It is the rank's transport that takes a message, whatever the receiving actor is doing.
  if (disturbance_.blocking_sends && ranks.first != ranks.second &&
      (from.role == Role::Stage || from.role == Role::Group)) {
    Worker& sender = workers_[from.index];
    double& free_at = from.role == Role::Stage ? sender.stage_free_at : sender.group_free_at;
    free_at = std::max(free_at, arrival);
  }
  envelope.sent_at = now_;
  at(arrival, [this, envelope = std::move(envelope)]() mutable { deliver(std::move(envelope)); });
}

void VirtualCluster::deliver(Envelope envelope) {
  const int index = envelope.to.index;
  switch (envelope.to.role) {
    case Role::Stage:
      workers_[index].stage.receive(std::move(envelope));
      if (!workers_[index].stage_active) start_next_task(index);
      break;
    case Role::Group:
      reduce(std::move(envelope));
      break;
    case Role::Inbox:
      workers_[index].ended.insert(std::get<protocol::Awaited>(envelope.message).tag);
      if (!workers_[index].stage_active) start_next_task(index);
      break;
    case Role::Supervisor:
      obey(supervisor_.receive(std::move(envelope.message), now_));
      break;
    case Role::Client:
    case Role::Snapshots:
      work_.carry_out(*this, envelope);
      break;
  }
}

void VirtualCluster::reduce(Envelope envelope) {
  Worker& worker = workers_[envelope.to.index];
  const double seconds = work_.reduction_seconds(envelope);
  const bool takes_turns = seconds > 0 && !work_.reduction_overlaps();
  worker.group_free_at =
      std::max({now_, worker.group_free_at, takes_turns ? worker.stage_free_at : 0}) + seconds;
  if (takes_turns) worker.stage_free_at = worker.group_free_at;
  at(worker.group_free_at, [this, &worker, envelope = std::move(envelope)]() mutable {
    const Address member = envelope.to;
    for (Envelope& reply : worker.group.receive(std::move(envelope))) {
      send(member, std::move(reply));
    }
  });
}

void VirtualCluster::start(int index, const GroupSpec& group, protocol::CollectiveKind kind,
                           const std::shared_ptr<protocol::BackgroundCollective>& collective,
                           double delay) {
  Worker& worker = workers_[index];
  const protocol::CollectiveTag tag{group.id, worker.collectives[{group.id, group.rank}]++,
                                    group.rank};
  if (const auto* reduce = std::get_if<ReduceGradient>(&worker.task->instruction)) {
    worker.reductions[reduce->number] = tag;
  } else {
    worker.gathers.push_back(tag);
  }
  const Layout& layout = worker.stage.placement()->layout();
  const bool frees_input = protocol::awaits_readers(kind, layout.barrier) ||
                           (kind == protocol::CollectiveKind::ReduceScatter && layout.zero >= 2);
  after(delay,
        [this, index, start = protocol::StartCollective{tag, kind, frees_input}, collective] {
          send({Role::Stage, index}, {{Role::Group, index}, start, collective});
        });
}

bool VirtualCluster::collect(Worker& worker) {
  const Instruction& instruction = worker.task->instruction;
  if (std::holds_alternative<WaitUnshard>(instruction)) {
    if (worker.ended.erase(worker.gathers.front()) == 0) return false;
    worker.gathers.pop_front();
  }
  const auto* wait = std::get_if<WaitReduce>(&instruction);
  if (wait == nullptr) return true;
  const auto is_awaited = [&](const auto& each) {
    return each.first == wait->number.value_or(each.first);
  };
  std::erase_if(worker.reductions, [&](const auto& each) {
    return is_awaited(each) && worker.ended.erase(each.second) > 0;
  });
  return std::ranges::none_of(worker.reductions, is_awaited);
}

void VirtualCluster::start_next_task(int index) {
  Worker& worker = workers_[index];
  if (!worker.task) worker.task = worker.stage.next();
  worker.stage_active = worker.task.has_value();
  if (!worker.task) return;
  // An action's result leaves as it ends, whatever the replica group has to do by then.
  const Instruction& instruction = worker.task->instruction;
  const bool ends_action = std::holds_alternative<Send>(instruction) ||
                           std::holds_alternative<ReduceGradient>(instruction);
  if (worker.stage_free_at > now_ && !ends_action) {
    return at(worker.stage_free_at, [this, index] { start_next_task(index); });
  }
  worker.stage_active = collect(worker);
  if (!worker.stage_active) return;
  // A move changes the groups of buckets, whose collectives then count from 0 again.
  if (std::holds_alternative<protocol::Move>(worker.stage.order())) {
    std::erase_if(worker.collectives,
                  [](const auto& each) { return each.first.first.bucket >= 0; });
  }
  const double end = now_ + work_.run(*this, index, *worker.task);
  worker.task.reset();
  worker.stage_free_at = std::max(worker.stage_free_at, end);
  at(end, [this, index] { start_next_task(index); });
}

void VirtualCluster::obey(std::vector<protocol::Command> commands) {
  for (protocol::Command& command : commands) {
    if (auto* envelope = std::get_if<Envelope>(&command)) {
      send({Role::Supervisor}, std::move(*envelope));
    } else {
      work_.carry_out(*this, command);
    }
  }
}

}  // namespace actorpp
