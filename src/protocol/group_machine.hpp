#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "protocol/arithmetic.hpp"
#include "protocol/shard_server.hpp"
#include "protocol/term_scatter.hpp"

namespace actorpp::protocol {

/// One worker's member of its replica group. It sums each gradient over the replicas and over the
/// layers that share the bucket: a reduce-scatter, then an all-gather, both in place. The order of
/// a sum depends only on the holders' numbers, never on ranks, cuts or arrival. Statistics go the
/// same way, to their maximum.
///
/// Under ZeRO the copies first reduce-scatter each tile, and only a shard's sum over the bucket's
/// uses and sharers is left to do in this way.
///
/// On GPUs a member requests the contributions to two buckets at a time. Otherwise a faster replica
/// could put a second copy of all its gradients in this GPU's memory.
class GroupMachine {
 public:
  GroupMachine(int worker, std::shared_ptr<const Placement> placement,
               const Arithmetic& arithmetic);

  /// Returns what to send.
  std::vector<Envelope> receive(Envelope envelope);

 private:
  struct Reduction {
    Payload gradient;
    bool ready = false;
    std::vector<int> unanswered;  // holders that are owed a contribution once it is ready
    std::map<int, Payload> contributions;
    int shards_done = 0;
  };
  struct Key {
    int bucket = 0;
    int tile = 0;
    int holder = 0;

    auto operator<=>(const Key&) const = default;
  };

  void scatter(Key key, Payload gradient);
  void contribute(Key key);
  void request_contributions();
  void sum_if_complete(Key key);
  void gather(const Reduced& reduced, const Payload& shard);
  void shard_done(Key key);
  Address member(int bucket, int holder) const;
  int gradients_held() const;
  void report();

  int worker_;
  std::shared_ptr<const Placement> placement_;
  const Arithmetic* arithmetic_;
  Sharding sharding_;
  TermScatter terms_;
  ShardServer server_;
  bool waits_for_requests_;

  bool ordered_ = false;
  int unfinished_ = 0;  // below zero while gradients outrun the order
  std::map<Key, Reduction> reductions_;
  std::deque<Key> unrequested_;
  std::set<Key> requested_;  // and not yet summed
  std::map<Key, Arithmetic::Reading> squares_;
  std::vector<Envelope> outbox_;
};

}  // namespace actorpp::protocol
