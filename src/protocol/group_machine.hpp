#pragma once

#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "base/computed_list.hpp"
#include "protocol/messages.hpp"

namespace actorpp::protocol {

/// The payload of a StartCollective: an OrderedCollective, whatever its tensors are.
class BackgroundCollective {
 public:
  virtual ~BackgroundCollective() = default;

  virtual bool done() const = 0;
  virtual const Round& round() const = 0;
  virtual Payload outgoing(const Route& route) = 0;
  virtual void take(std::vector<Payload> arrived) = 0;
  /// For the stage, once it is done.
  virtual Payload completion() { return nullptr; }
  /// For the members that it has read from, where a device may not have done that yet.
  virtual Payload acknowledgement() { return nullptr; }
  /// Puts the completion after another member's acknowledgement.
  virtual void await_reader(const Payload& /*acknowledgement*/) {}

  ComputedList<int> workers;  // by rank in the group
};

/// Runs one worker's collectives on gradients and weights while its stage computes, and tells the
/// stage's inbox of each that ends.
///
/// Those of a data-parallel group are ZeRO's. They end in the order of their numbers, since
/// successive ones add to the same shard. Their shards are sent only on request, so that a faster
/// replica cannot fill a slower one's memory.
class GroupMachine {
 public:
  explicit GroupMachine(int worker) : worker_(worker) {}

  /// Returns what to send.
  std::vector<Envelope> receive(Envelope envelope);

 private:
  struct Pending {
    std::shared_ptr<BackgroundCollective> collective;  // null while others are ahead
    bool gathers_weights = false;
    bool acknowledges = false;  // in a last, empty round
    int round = 0;
    std::vector<int> ready_members;  // that may be sent this round's shard, and have not been
    int sent = 0;
    std::set<int> readers;  // of what it has sent in any round
    std::set<int> senders;
    bool requested = false;
    std::map<int, std::map<int, Payload>> arrived;  // by round and member
  };

  struct ZeroQueue {
    std::map<CollectiveTag, Pending> pending;
    int64_t ended = 0;
  };

  /// Returns whether the collective has ended.
  bool advance(const CollectiveTag& tag, Pending& pending);
  void advance_zero(ZeroQueue& queue);
  Address member(const Pending& pending, int rank) const {
    return {Role::Group, pending.collective->workers[rank]};
  }

  int worker_;
  std::map<CollectiveTag, Pending> pending_;
  std::map<GroupKind, ZeroQueue> zero_;
  std::vector<Envelope> outbox_;
};

}  // namespace actorpp::protocol
