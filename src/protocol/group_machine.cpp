#include "protocol/group_machine.hpp"

#include <algorithm>
#include <ranges>
#include <stdexcept>

#include "base/overloaded.hpp"

namespace actorpp::protocol {
namespace {

constexpr int most_requested = 2;  // one is summed while the next arrives

bool is_zero(const CollectiveTag& tag) { return is_data_parallel(tag.group.kind); }

std::vector<int> members_of(const std::vector<Route>& routes) {
  std::vector<int> members(routes.size());
  std::ranges::transform(routes, members.begin(), &Route::member);
  return members;
}

}  // namespace

std::vector<Envelope> GroupMachine::receive(Envelope envelope) {
  CollectiveTag tag;
  const auto find = [&](const CollectiveTag& named) -> Pending& {
    tag = named;
    return (is_zero(tag) ? zero_[tag.group.kind].pending : pending_)[tag];
  };
  std::visit(
      Overloaded{
          [&](const StartCollective& start) {
            Pending& pending = find(start.tag);
            pending.collective = std::static_pointer_cast<BackgroundCollective>(envelope.payload);
            pending.gathers_weights = start.kind == CollectiveKind::AllGather;
            // A sum that is sent is a view, which the next group's all-reduce would overwrite.
            pending.acknowledges = start.frees_input || (start.kind == CollectiveKind::AllReduce &&
                                                         tag.group.kind != GroupKind::Contributors);
            if (!is_zero(tag))
              pending.ready_members = members_of(pending.collective->round().sends);
          },
          [&](const ShardRequest& request) {
            find(request.tag).ready_members.push_back(request.from);
          },
          [&](const Shard& shard) {
            find(shard.tag).arrived[shard.round][shard.from] = std::move(envelope.payload);
          },
          [](const auto&) { throw std::logic_error("a replica group got another's message"); }},
      envelope.message);
  envelope.payload.reset();

  if (is_zero(tag)) {
    advance_zero(zero_[tag.group.kind]);
  } else if (advance(tag, pending_.at(tag))) {
    pending_.erase(tag);
  }
  return std::exchange(outbox_, {});
}

bool GroupMachine::advance(const CollectiveTag& tag, Pending& pending) {
  if (!pending.collective) return false;
  BackgroundCollective& collective = *pending.collective;
  while (!collective.done() || pending.acknowledges) {
    const Round* round = collective.done() ? nullptr : &collective.round();
    for (const int other : std::exchange(pending.ready_members, {})) {
      Payload shard;
      if (round != nullptr) {
        shard = collective.outgoing(*std::ranges::find(round->sends, other, &Route::member));
        pending.readers.insert(other);
      } else {
        shard = collective.acknowledgement();
      }
      outbox_.push_back(
          {member(pending, other),
           Shard{{tag.group, tag.number, other}, tag.rank, pending.round, pending.gathers_weights},
           std::move(shard)});
      ++pending.sent;
    }
    const bool has_turn = !is_zero(tag) || tag == zero_[tag.group.kind].pending.begin()->first;
    std::map<int, Payload>& arrived = pending.arrived[pending.round];
    if (!has_turn) return false;
    if (round == nullptr) {
      if (arrived.size() < pending.readers.size()) return false;
      for (const auto& [reader, answer] : arrived) {
        if (answer) collective.await_reader(answer);
      }
      break;
    }
    if (pending.sent < std::ssize(round->sends) || arrived.size() < round->receives.size()) {
      return false;
    }

    std::vector<Payload> shards;
    for (auto& [sender, shard] : arrived) {
      pending.senders.insert(sender);
      shards.push_back(std::move(shard));
    }
    collective.take(std::move(shards));
    ++pending.round;
    pending.sent = 0;
    pending.ready_members = collective.done()
                                ? std::vector(pending.senders.begin(), pending.senders.end())
                                : members_of(collective.round().sends);
  }
  outbox_.push_back({{Role::Inbox, worker_}, Awaited{tag, tag.rank}, collective.completion()});
  return true;
}

void GroupMachine::advance_zero(ZeroQueue& queue) {
  int place = 0;
  for (auto next = queue.pending.begin(); next != queue.pending.end();) {
    auto& [tag, pending] = *next;
    // A stage's messages may overtake each other, so a number may be missing as yet.
    if (tag.number != queue.ended + place || !pending.collective) return;
    if (place < most_requested && !std::exchange(pending.requested, true)) {
      for (const int other : members_of(pending.collective->round().receives)) {
        outbox_.push_back(
            {member(pending, other), ShardRequest{{tag.group, tag.number, other}, tag.rank}});
      }
    }
    if (advance(tag, pending)) {
      next = queue.pending.erase(next);
      ++queue.ended;
    } else {
      ++next;
      ++place;
    }
  }
}

}  // namespace actorpp::protocol
