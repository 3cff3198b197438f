#pragma once

#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "protocol/messages.hpp"
#include "protocol/placement.hpp"

namespace actorpp::protocol {

/// What a reduction does to payloads.
class Arithmetic {
 public:
  /// A number that a device may still be working out. All are read after the order's last sum,
  /// and the gradients are final once they have been.
  using Reading = std::function<double()>;

  virtual ~Arithmetic() = default;
  /// A view of part `index` of `count`, which may be empty.
  virtual Payload shard(const Payload& whole, int index, int count) const = 0;
  virtual void add(const Payload& to, const Payload& addend) const = 0;
  virtual void keep_larger(const Payload& to, const Payload& other) const = 0;
  virtual void copy(const Payload& to, const Payload& from) const = 0;
  virtual Reading sum_of_squares(const Payload& values) const = 0;
};

/// One worker's member of its replica group. It sums each gradient over the replicas and over the
/// layers that share the bucket: a reduce-scatter, then an all-gather, both in place. The order of
/// a sum depends only on the holders' numbers, never on ranks, cuts or arrival. Statistics go the
/// same way, to their maximum.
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
    std::map<int, Payload> contributions;
    int shards_done = 0;
  };
  using Key = std::pair<int, int>;  // bucket, holder

  void scatter(Key key, Payload gradient);
  void sum_if_complete(Key key);
  void gather(const Reduced& reduced, const Payload& shard);
  void shard_done(Key key);
  Address member(int bucket, int holder) const;
  int gradients_held() const;

  int worker_;
  std::shared_ptr<const Placement> placement_;
  const Arithmetic* arithmetic_;

  bool ordered_ = false;
  int unfinished_ = 0;  // below zero while gradients outrun the order
  std::map<Key, Reduction> reductions_;
  std::map<Key, Arithmetic::Reading> squares_;
  std::vector<Envelope> outbox_;
};

}  // namespace actorpp::protocol
