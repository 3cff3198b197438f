#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>

namespace actorpp {

/// Puts one rank's transfers in an order that all ranks agree on, with no leader.
///
/// A GPU may run NCCL's kernels one at a time, whatever their streams, and each spins until its
/// match runs. Two ranks that both send and then receive would hang. In one global order, the
/// earliest unfinished transfer is at the front on both of its ranks, so it always ends.
///
/// The sender proposes a time on a logical clock, and the receiver grants a later one.
template <class Transfer>
class LaunchOrder {
 public:
  explicit LaunchOrder(int rank) : rank_(rank) {}

  /// The sender's part. The proposal goes to the receiver.
  int64_t propose(Transfer transfer) {
    ++clock_;
    queue_.emplace(earliest_place(clock_), std::move(transfer));
    return clock_;
  }

  /// The receiver's part. The grant goes back to the sender.
  int64_t grant(int64_t proposal, Transfer transfer) {
    clock_ = std::max(clock_, proposal) + 1;
    queue_.emplace(Place{clock_, rank_}, std::move(transfer));
    return clock_;
  }

  void granted(int64_t proposal, int64_t time, int receiver) {
    clock_ = std::max(clock_, time);
    queue_.emplace(Place{time, receiver}, std::move(queue_.at(earliest_place(proposal))));
    queue_.erase(earliest_place(proposal));
  }

  /// The next to launch, unless a proposal that is still open may yet come before it.
  std::optional<Transfer> next() {
    if (queue_.empty() || queue_.begin()->first.second == undecided) return std::nullopt;
    return std::move(queue_.extract(queue_.begin()).mapped());
  }

 private:
  using Place = std::pair<int64_t, int>;  // the time, and the rank that granted it
  static constexpr int undecided = -1;
  static Place earliest_place(int64_t proposal) { return {proposal + 1, undecided}; }

  int rank_;
  int64_t clock_ = 0;
  std::map<Place, Transfer> queue_;
};

}  // namespace actorpp
