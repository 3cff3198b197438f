#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>

#include <string>
#include <vector>

#include "comm/fake_group.hpp"
#include "spec/parts.hpp"
#include "tests/nn/whole_model.hpp"
#include "tests/spec/small_models.hpp"
#include "tests/support/tensor_test.hpp"
#include "tests/support/thread_group.hpp"

namespace actorpp::testing {
namespace {

using namespace nn;

/// The first of two members, which tells when it sends and when it waits.
struct WatchedGroup final : FakeProcessGroup {
  WatchedGroup() : FakeProcessGroup(0, 2) {}
  Work exchange(std::vector<Outgoing> sends, std::vector<Incoming> receives,
                const at::TensorOptions& options) override {
    on_send();
    return Work([this, work = FakeProcessGroup::exchange(sends, receives, options)]() mutable {
      on_receive();
      std::vector<at::Tensor> tensors = work.wait_all();
      for (const at::Tensor& tensor : tensors) tensor.fill_(1);
      return tensors;
    });
  }

  std::function<void()> on_send = [] {};
  std::function<void()> on_receive = [] {};
};

TEST_CASE("collectives take uneven and empty shards, and give every member the same bits") {
  for (const int size : {2, 3, 5}) {
    for (const int64_t rows : {0, 2, 7, 3001}) {
      CAPTURE(size);
      CAPTURE(rows);
      const auto partial = [&](int member) {
        return at::arange(rows * 3, at::kFloat).add(member).sin().view({rows, 3});
      };
      at::Tensor expected = partial(0);
      for (int member = 1; member <= size; ++member) expected.add_(partial(member));

      ThreadGroup threads(size);
      const auto results = threads.run([&](ProcessGroup& group) {
        const auto shards = split_rows(rows, size);
        const at::Tensor addend = rows_of(partial(size), shards[group.rank()]);
        const at::Tensor own = group.reduce_scatter(partial(group.rank()), shards, addend).wait();
        return std::vector{group.all_gather(own, shards).wait(),
                           group.all_reduce(partial(group.rank()), partial(size)).wait()};
      });
      for (const auto& sums : results) CHECK((sums[0].equal(expected) && sums[1].equal(expected)));
      CHECK(threads.all_received());
    }
  }
}

TEST_CASE("bf16 is summed in fp32") {
  const auto sums = ThreadGroup(3).run([](ProcessGroup& group) {
    const at::Tensor partial = at::full({1}, group.rank() == 0 ? 256 : 1, at::kBFloat16);
    return group.all_reduce(partial).wait().item<float>();
  });
  CHECK(sums == std::vector<float>(3, 258));
}

TEST_CASE("a column split's weight gradient is computed while its input's gradient travels") {
  using SequenceMode = Topology::SequenceMode;
  for (const auto mode : {SequenceMode::None, SequenceMode::SplitGather, SequenceMode::Ring}) {
    CAPTURE(static_cast<int>(mode));
    WholeModel model(tensor_part(describe(small_llama), 0, 2));
    WatchedGroup group;
    model.forward(model.microbatch({{0, 8}}, /*score_all=*/true),
                  {.tensor_group = &group, .sequence_mode = mode});

    const at::Tensor watched = model.gradient_of("model.layers.1.mlp.up_proj.weight");
    std::string events;
    bool written = false;
    const auto note = [&](char event) {
      if (!written && watched.any().item<bool>()) events += 'W';
      written = watched.any().item<bool>();
      events += event;
    };
    group.on_send = [&] { note('s'); };
    group.on_receive = [&] { note('r'); };
    model.backward();
    // Where rows are sharded, the input comes in again first.
    CHECK(events.find(mode == SequenceMode::None ? "sWr" : "ssrW") != std::string::npos);
  }
}

}  // namespace
}  // namespace actorpp::testing
