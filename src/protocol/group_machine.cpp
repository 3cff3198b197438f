#include "protocol/group_machine.hpp"

#include <stdexcept>

#include "protocol/overloaded.hpp"

namespace actorpp::protocol {

GroupMachine::GroupMachine(int worker, std::shared_ptr<const Placement> placement,
                           const Arithmetic& arithmetic)
    : worker_(worker), placement_(std::move(placement)), arithmetic_(&arithmetic) {}

std::vector<Envelope> GroupMachine::receive(Envelope envelope) {
  std::visit(Overloaded{[&](const Order& order) {
                          ordered_ = true;
                          if (const auto* move = std::get_if<Move>(&order)) {
                            placement_ = placement_->moved(move->blocks, move->recompute);
                          } else {
                            unfinished_ += gradients_held();
                          }
                        },
                        [&](const GradientReady& ready) {
                          scatter({ready.bucket, ready.holder}, std::move(envelope.payload));
                        },
                        [&](const Contribution& part) {
                          const Key key{part.bucket, part.holder};
                          reductions_[key].contributions[part.from] = std::move(envelope.payload);
                          sum_if_complete(key);
                        },
                        [&](const Reduced& reduced) { gather(reduced, envelope.payload); },
                        [](const auto&) {
                          throw std::logic_error("a replica group got another's message");
                        }},
             envelope.message);

  if (ordered_ && unfinished_ == 0) {
    ordered_ = false;
    GroupDone report;
    for (const auto& [key, read] : std::exchange(squares_, {})) {
      const double sum = read();
      const BucketSpec& spec = placement_->part_of(worker_).buckets[key.first];
      if (spec.is_statistics()) continue;
      report.squares.push_back({key.first, static_cast<int>(spec.sharers.first), key.second, sum});
    }
    outbox_.push_back({{Role::Supervisor}, std::move(report)});
  }
  return std::exchange(outbox_, {});
}

void GroupMachine::scatter(Key key, Payload gradient) {
  const auto [bucket, holder] = key;
  const int holders = placement_->holders(bucket, worker_);
  for (int other = 0; other < holders; ++other) {
    if (other == holder) continue;
    outbox_.push_back({member(bucket, other), Contribution{bucket, holder, other},
                       arithmetic_->shard(gradient, other, holders)});
  }
  reductions_[key].gradient = std::move(gradient);
  reductions_[key].ready = true;
  sum_if_complete(key);
}

void GroupMachine::sum_if_complete(Key key) {
  const auto [bucket, holder] = key;
  const int holders = placement_->holders(bucket, worker_);
  Reduction& reduction = reductions_.at(key);
  if (!reduction.ready || std::ssize(reduction.contributions) < holders - 1) return;

  const Payload sum = arithmetic_->shard(reduction.gradient, holder, holders);
  const bool maxima = placement_->part_of(worker_).buckets[bucket].keeps_maxima();
  const auto combine = maxima ? &Arithmetic::keep_larger : &Arithmetic::add;
  for (const auto& [other, part] : reduction.contributions) (arithmetic_->*combine)(sum, part);
  for (const auto& [other, part] : std::exchange(reduction.contributions, {})) {
    outbox_.push_back({member(bucket, other), Reduced{bucket, holder, other}, sum});
  }
  squares_[key] = arithmetic_->sum_of_squares(sum);
  shard_done(key);
}

// The shard that this overwrites was our contribution, which its sender has finished reading.
void GroupMachine::gather(const Reduced& reduced, const Payload& shard) {
  const Key key{reduced.bucket, reduced.holder};
  const int holders = placement_->holders(reduced.bucket, worker_);
  arithmetic_->copy(arithmetic_->shard(reductions_.at(key).gradient, reduced.from, holders), shard);
  shard_done(key);
}

void GroupMachine::shard_done(Key key) {
  if (++reductions_.at(key).shards_done < placement_->holders(key.first, worker_)) return;
  reductions_.erase(key);
  --unfinished_;
}

Address GroupMachine::member(int bucket, int holder) const {
  return {Role::Group, placement_->holder(bucket, worker_, holder).worker};
}

int GroupMachine::gradients_held() const {
  const int stage = placement_->layout().stage_of(worker_);
  int count = 0;
  for (const int bucket : placement_->buckets_of(stage)) {
    const BucketSpec& spec = placement_->part_of(worker_).buckets[bucket];
    for (const int layer : spec.layers) {
      if (spec.is_reduced() && placement_->stage_of_layer(layer) == stage) ++count;
    }
  }
  return count;
}

}  // namespace actorpp::protocol
