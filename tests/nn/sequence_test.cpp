#include <ATen/ops/tensor.h>

#include <algorithm>
#include <chrono>
#include <numeric>
#include <thread>
#include <vector>

#include "nn/parallel/context_attention.hpp"
#include "nn/parallel/context_shards.hpp"
#include "tests/ops/support.hpp"
#include "tests/support/thread_group.hpp"

namespace actorpp::testing {
namespace {

using namespace nn;
using namespace ops::testing;
using SequenceMode = Topology::SequenceMode;

constexpr SequenceMode modes[] = {SequenceMode::AllToAll, SequenceMode::RingAttention};

/// Where a member's rows lie among the packed ones.
std::vector<int64_t> indices_of(const std::vector<int64_t>& lengths, SequenceMode mode, int member,
                                int members) {
  std::vector<Segment> rows = context_rows(lengths, mode, member, members);
  for (Segment& segment : rows) segment.first += starts_of(lengths)[segment.sample];
  return positions_of(rows);
}

ops::AttentionOperands rows_at(const ops::AttentionOperands& x, const at::Tensor& index) {
  return {x.query.index_select(0, index), x.key.index_select(0, index),
          x.value.index_select(0, index)};
}

TEST_CASE("a sequence group's members share out every row once, about evenly") {
  const std::vector<int64_t> lengths = {1, 37, 2, 64, 5};
  std::vector<int64_t> all(109);
  std::iota(all.begin(), all.end(), 0);
  for (const SequenceMode mode : modes) {
    for (const int members : {2, 3, 8, 200}) {
      std::vector<int64_t> dealt;
      for (int member = 0; member < members; ++member) {
        const std::vector<int64_t> own = indices_of(lengths, mode, member, members);
        CHECK(std::abs(std::ssize(own) - std::ssize(all) / members) <= std::ssize(lengths));
        dealt.insert(dealt.end(), own.begin(), own.end());
      }
      std::ranges::sort(dealt);
      CHECK(dealt == all);
    }
  }
}

TEST_CASE("a ring's members have the same causal work in every turn") {
  const auto imbalance = [](const std::vector<int64_t>& lengths, int members, int turn) {
    std::vector<int64_t> pairs(members);
    for (int member = 0; member < members; ++member) {
      const int owner = (member + members - turn) % members;
      const auto mode = SequenceMode::RingAttention;
      for (const Segment& queries : context_rows(lengths, mode, member, members)) {
        for (const Segment& keys : context_rows(lengths, mode, owner, members)) {
          if (keys.sample != queries.sample) continue;
          for (const int64_t position : positions_of({&queries, 1})) {
            pairs[member] += std::clamp<int64_t>(position + 1 - keys.first, 0, keys.count);
          }
        }
      }
    }
    return static_cast<double>(std::ranges::max(pairs)) / std::ranges::min(pairs);
  };
  for (const int members : {2, 3, 8}) {
    for (int turn = 0; turn < members; ++turn) {
      CHECK(imbalance({4800, 96}, members, turn) == 1);
      CHECK(imbalance({4099, 1501, 3}, members, turn) < 1.02);
    }
  }
}

TEST_CASE("heads are dealt evenly, each with its own key head") {
  for (const auto& [heads, key_heads] : {std::pair(9, 3), {14, 2}, {64, 8}, {5, 5}, {3, 1}}) {
    for (int members = 1; members < 18; ++members) {
      std::vector<int64_t> counts(members);
      int64_t head = 0;
      for (const HeadRun& run : split_heads(heads, key_heads, members)) {
        REQUIRE(run.queries.first == head);
        REQUIRE(run.queries.count % run.keys.count == 0);
        for (int64_t own = 0; own < run.queries.count; ++own, ++head) {
          CHECK(run.keys.first + own / (run.queries.count / run.keys.count) ==
                head / (heads / key_heads));
        }
        counts[run.member] += run.queries.count;
      }
      CHECK(head == heads);
      CHECK(std::ranges::max(counts) - std::ranges::min(counts) <= 1);
    }
  }
}

TEST_CASE("a part of a tensor is dropped as in the whole") {
  const uint64_t key = 0xfffffffdfffffffb;  // both halves wrap
  for (const at::Tensor& x : {normal({20, 40}, 1), wide(normal({20, 40}, 1))}) {
    const auto part = [](const at::Tensor& whole) { return whole.slice(0, 7, 18).slice(1, 9); };
    CHECK(ops::dropout(part(x), std::vector<int64_t>{11}, {0.5, {ops::key_from(key, 7, 9)}})
              .equal(part(ops::dropout(x, std::vector<int64_t>{20}, {0.5, {key}}))));
  }
}

/// The largest error of any member's output or gradients, against attention over the whole.
double group_error(const AttentionCase& test, SequenceMode mode, int members, bool reference) {
  const auto typed = [&](const auto& x) { return reference ? wide(x) : x; };
  const ops::AttentionOperands whole = typed(test.operands(1));
  const ops::AttentionOperands of_whole = typed(test.operands(5));
  const ops::Attended expected = ops::attention(whole, test.shape);
  const at::Tensor gradient = typed(normal(expected.output.sizes(), 9));
  ops::attention_backward(gradient, whole, expected, test.shape, of_whole);

  const auto attend = mode == SequenceMode::AllToAll ? attend_all_to_all : attend_in_ring;
  ThreadGroup threads(members);
  const std::vector<double> errors = threads.run([&](ProcessGroup& group) {
    const at::Tensor index =
        at::tensor(indices_of(test.shape.query_lengths, mode, group.rank(), members), at::kLong);
    const ContextAttended attended = attend(group, rows_at(whole, index), test.shape, {});
    const ops::AttentionOperands of_own = rows_at(whole, index);
    attended.backward(gradient.index_select(0, index), of_own);
    const ops::AttentionOperands wanted = rows_at(of_whole, index);
    return error(attended.output, expected.output.index_select(0, index)) +
           error(of_own.query, wanted.query) + error(of_own.key, wanted.key) +
           error(of_own.value, wanted.value);
  });
  CHECK(threads.all_received());
  return std::reduce(errors.begin(), errors.end());
}

TEST_CASE("a group attends as one worker does, dropout included") {
  const AttentionCase cases[] = {
      {{{150, 1, 7, 33}, {150, 1, 7, 33}, true, 0.3, {0.25, {1, 2, 3, 4}}}, 9, 3, 8},
      {{{40}, {40}, true, 0.5}, 2, 1, 5},
      {{{2}, {2}, true, 0.5, {0.25, {7}}}, 4, 4, 3}};
  for (const AttentionCase& test : cases) {
    for (const SequenceMode mode : modes) {
      for (const int members : {2, 3, 5}) {
        CAPTURE(test.heads);
        CAPTURE(mode);
        CAPTURE(members);
        CHECK(group_error(test, mode, members, /*reference=*/false) < 2e-5);
        CHECK(group_error(test, mode, members, /*reference=*/true) < 1e-12);
      }
    }
  }
}

TEST_CASE("blocks do not pile up at a ring's slowest member") {
  const AttentionCase test{{{24}, {24}, true, 0.5}, 2, 1, 4};
  const ops::AttentionOperands own = rows_at(test.operands(1), at::tensor({0, 1, 2, 3}, at::kLong));
  ThreadGroup threads(6);
  threads.run([&](ProcessGroup& group) {
    if (group.rank() == 0) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    return attend_in_ring(group, own, test.shape, {}).output;
  });
  CHECK(threads.longest_queue() == 1);
}

}  // namespace
}  // namespace actorpp::testing
