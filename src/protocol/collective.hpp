#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "base/computed_list.hpp"
#include "base/range.hpp"
#include "protocol/rounds.hpp"

namespace actorpp::protocol {

enum class ReduceOp : uint8_t { Sum, Max };

/// One member's call of a collective, which works by rows.
template <class Tensor>
struct CollectiveCall {
  CollectiveKind kind = CollectiveKind::AllReduce;
  Tensor input;                // for an all-gather that is not in place, the member's own rows
  ComputedList<Range> shards;  // each member's rows of the whole; one may be empty
  /// For gradients and weights. The result overwrites `input`, or its own shard.
  bool in_place = false;
  ReduceOp op = ReduceOp::Sum;
  /// Added to a sum. In place it is this tensor that takes the result, and `input` is scratch.
  std::optional<Tensor> addend;
};

inline ComputedList<Range> split_rows(int64_t rows, int members) {
  return ComputedList<Range>(members,
                             [=](int64_t member) { return split_range(rows, member, members); });
}

/// A collective as rounds: a reduce-scatter, an all-gather, or one and then the other. The order of
/// a sum depends only on the members' ranks. In place the own shard comes first; otherwise all come
/// in rank order, and then the addend. `Ops` does the arithmetic, on tensors in a run and on their
/// stand-ins in a simulation.
template <class Ops>
class OrderedCollective {
 public:
  using Tensor = typename Ops::Tensor;

  OrderedCollective(CollectiveCall<Tensor> call, int rank)
      : call_(std::move(call)),
        rank_(rank),
        rounds_(collective_rounds(call_.kind, rank, static_cast<int>(call_.shards.size()),
                                  /*may_relay=*/call_.in_place)) {
    const bool has_only_own = call_.kind == CollectiveKind::AllGather && !call_.in_place;
    own_ = has_only_own ? call_.input : rows({rank_, 1});
  }

  bool done() const { return next_ == rounds_.size(); }
  /// The one that is under way.
  const Round& round() const { return rounds_[next_]; }
  Tensor outgoing(const Route& route) const {
    return round().gathers && !call_.in_place ? own_ : rows(route.owners);
  }
  int64_t incoming_rows(const Route& route) const { return range_of(route.owners).count; }
  const CollectiveCall<Tensor>& call() const { return call_; }

  /// Ends the round with what has come, in the order of its `receives`.
  void take(std::vector<Tensor> arrived) {
    round().gathers ? gather(std::move(arrived)) : reduce(std::move(arrived));
    ++next_;
  }

  /// Once done, unless in place.
  const Tensor& result() const { return own_; }

 private:
  Range range_of(Range owners) const {
    const int64_t first = call_.shards[owners.first].first;
    const Range last = call_.shards[owners.first + owners.count - 1];
    return {first, last.first + last.count - first};
  }
  Tensor rows(Range owners) const { return Ops::rows(call_.input, range_of(owners)); }

  void reduce(std::vector<Tensor> arrived) {
    if (!call_.in_place) {
      arrived.insert(arrived.begin() + rank_, own_);
      if (call_.addend) {
        const bool whole = call_.kind == CollectiveKind::AllReduce;
        arrived.push_back(whole ? Ops::rows(*call_.addend, call_.shards[rank_]) : *call_.addend);
      }
      own_ = Ops::sum(arrived);
      return;
    }
    Tensor total = rows(round().own);
    if (call_.addend && next_ + 1 == rounds_.size()) {
      arrived.insert(arrived.begin(), std::exchange(total, *call_.addend));
    }
    for (const Tensor& each : arrived) Ops::accumulate(total, each, call_.op);
  }

  // In place this overwrites rows that were sent, but only those whose sum has come back.
  void gather(std::vector<Tensor> arrived) {
    if (!call_.in_place) {
      arrived.insert(arrived.begin() + rank_, own_);
      own_ = Ops::concatenate(arrived);
      return;
    }
    for (auto next = arrived.begin(); const Route& route : round().receives) {
      Ops::copy(rows(route.owners), *next++);
    }
  }

  CollectiveCall<Tensor> call_;
  int rank_;
  std::vector<Round> rounds_;
  size_t next_ = 0;
  Tensor own_;
};

}  // namespace actorpp::protocol
