#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <array>
#include <utility>

#include "comm/process_group.hpp"
#include "nn/components/sinks.hpp"
#include "nn/parallel/context_attention.hpp"
#include "nn/parallel/context_shards.hpp"

// A block is one member's keys and values, [rows, 2 * key heads, width]. In turn t a member works
// on the block of the member t places before it, while that block travels on to the next.
namespace actorpp::nn {
namespace {

at::ScalarType wide_type(const at::Tensor& x) {
  return at::promoteTypes(x.scalar_type(), at::kFloat);
}

at::Tensor wide_zeros_like(const at::Tensor& x) { return x.new_zeros(x.sizes(), wide_type(x)); }

ops::AttentionOperands operands_of(at::Tensor query, const at::Tensor& block) {
  const auto halves = block.chunk(2, 1);
  return {std::move(query), halves[0], halves[1]};
}

/// Makes `total` the attention over its keys and `part`'s, each weighed by its denominator.
void merge(ops::Attended& total, const ops::Attended& part, at::IntArrayRef by_head) {
  const at::Tensor output = part.output.view(by_head).to(wide_type(part.output));
  if (!total.output.defined()) {
    total = {output, part.statistics};
    return;
  }
  total.output.lerp_(output, part.statistics.sub(total.statistics).sigmoid_().t().unsqueeze(2));
  total.statistics = total.statistics.logaddexp(part.statistics);
}

class AttentionRing {
 public:
  AttentionRing(ProcessGroup& group, ops::AttentionOperands own, const ops::AttentionShape& whole,
                at::Tensor sinks)
      : group_(&group),
        next_((group.rank() + 1) % group.size()),
        previous_((group.rank() + group.size() - 1) % group.size()),
        own_(std::move(own)),
        whole_(whole),
        sinks_(std::move(sinks)),
        chunks_(zigzag(whole.query_lengths, group.rank(), group.size())) {}

  at::Tensor forward() {
    std::array<ops::Attended, 2> totals;
    go_round([&](int turn, const at::Tensor& block) {
      each_pair(turn, [&](int half, Range keys, const ops::AttentionShape& shape) {
        const at::Tensor query = rows_of(own_.query, chunks_[half].rows);
        merge(totals[half], ops::attention(operands_of(query, rows_of(block, keys)), shape),
              query.sizes());
      });
    });
    for (ops::Attended& total : totals) total = with_sinks(total, sinks_);
    statistics_ = {totals[0].statistics, totals[1].statistics};
    output_ = at::cat({totals[0].output, totals[1].output}).flatten(1).to(own_.query.scalar_type());
    return output_;
  }

  /// A block's gradient follows it one turn behind, growing, and ends at the block's owner.
  at::Tensor backward(const at::Tensor& gradient, const ops::AttentionOperands& gradients) const {
    const at::Tensor of_query = wide_zeros_like(own_.query);
    at::Tensor of_own_block;
    Work earlier;
    go_round([&](int turn, const at::Tensor& block) {
      at::Tensor of_block = add_gradients(turn, block, gradient, of_query);
      if (turn == 0) {
        of_own_block = std::move(of_block);
        return;
      }
      if (earlier) of_block.add_(earlier.wait());
      earlier = pass_on(of_block, turn);
    });
    if (earlier) of_own_block.add_(earlier.wait());
    const ops::AttentionOperands sums = operands_of(of_query, of_own_block);
    gradients.query.copy_(sums.query);
    gradients.key.copy_(sums.key);
    gradients.value.copy_(sums.value);
    return sinks_.defined() ? sinks_gradient(gradient, {output_, at::cat(statistics_, 1)}, sinks_)
                            : sinks_;
  }

 private:
  template <class Visit>
  void go_round(const Visit& work) const {
    at::Tensor block = at::cat({own_.key, own_.value}, 1);
    Work next;
    for (int turn = 0; turn < group_->size(); ++turn) {
      if (next) block = next.wait();
      if (turn + 1 < group_->size()) {
        if (turn > 0) wait_for_room();
        next = pass_on(block, turn);
      }
      work(turn, block);
    }
  }

  std::array<Chunk, 2> chunks_in(int turn) const {
    const int size = group_->size();
    return zigzag(whole_.query_lengths, (group_->rank() + size - turn) % size, size);
  }

  /// Sends this turn's block or its gradient, and receives the next turn's.
  Work pass_on(const at::Tensor& block, int turn) const {
    const auto [early, late] = chunks_in(turn + 1);
    return group_->send_receive(block, next_, previous_, early.rows.count + late.rows.count);
  }

  /// Backpressure: messages are buffered, so blocks would else pile up at the slowest member.
  void wait_for_room() const { group_->send_receive(at::empty({0}), previous_, next_, 0).wait(); }

  /// For each own chunk, and each chunk of the turn's block that it sees.
  template <class Work>
  void each_pair(int turn, const Work& work) const {
    for (const Chunk& keys : chunks_in(turn)) {
      for (const int half : {0, 1}) {
        if (keys.index <= chunks_[half].index) work(half, keys.rows, shape_of(chunks_[half], keys));
      }
    }
  }

  // An earlier chunk is never the shorter, so every query has a key and a true denominator.
  ops::AttentionShape shape_of(const Chunk& queries, const Chunk& keys) const {
    ops::AttentionShape shape{lengths_of(queries.segments),
                              lengths_of(keys.segments),
                              queries.index == keys.index,
                              whole_.scale,
                              whole_.dropout,
                              whole_.query_lengths};
    for (size_t sample = 0; sample < shape.dropout.keys.size(); ++sample) {
      uint64_t& key = shape.dropout.keys[sample];
      key = ops::key_from(key, queries.segments[sample].first, keys.segments[sample].first);
    }
    return shape;
  }

  /// Adds to the queries' gradient, and returns what they give to the block's.
  at::Tensor add_gradients(int turn, const at::Tensor& block, const at::Tensor& gradient,
                           const at::Tensor& of_query) const {
    at::Tensor of_block = wide_zeros_like(block);
    each_pair(turn, [&](int half, Range keys, const ops::AttentionShape& shape) {
      const Range rows = chunks_[half].rows;
      const at::Tensor query = rows_of(own_.query, rows);
      const at::Tensor seen = rows_of(block, keys);
      const at::Tensor of_these_queries = query.new_empty(query.sizes());
      const at::Tensor of_seen = seen.new_empty(seen.sizes());
      ops::attention_backward(rows_of(gradient, rows), operands_of(query, seen),
                              {rows_of(output_, rows), statistics_[half]}, shape,
                              operands_of(of_these_queries, of_seen));
      rows_of(of_query, rows).add_(of_these_queries);
      rows_of(of_block, keys).add_(of_seen);
    });
    return of_block;
  }

  ProcessGroup* group_;
  int next_;
  int previous_;
  ops::AttentionOperands own_;
  ops::AttentionShape whole_;
  at::Tensor sinks_;
  std::array<Chunk, 2> chunks_;
  at::Tensor output_;
  std::array<at::Tensor, 2> statistics_;  // by chunk, over all keys
};

}  // namespace

ContextAttended attend_in_ring(ProcessGroup& group, const ops::AttentionOperands& own,
                               const ops::AttentionShape& whole, const at::Tensor& sinks) {
  TORCH_CHECK(
      whole.causal && whole.window == 0,
      R"(a sample is longer than the sliding window, which "ring_attn" cannot serve; use "all_to_all")");
  AttentionRing ring(group, own, whole, sinks);
  at::Tensor output = ring.forward();
  return {std::move(output), [ring = std::move(ring)](const at::Tensor& gradient,
                                                      const ops::AttentionOperands& gradients) {
            return ring.backward(gradient, gradients);
          }};
}

}  // namespace actorpp::nn
