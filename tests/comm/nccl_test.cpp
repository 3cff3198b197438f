#include <ATen/ops/full.h>

#include <atomic>
#include <random>
#include <set>

#include "comm/device_transport.hpp"
#include "comm/launch_order.hpp"
#include "comm/mpi_host.hpp"
#include "comm/nccl_links.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/strict_gpu.hpp"
#include "tests/support/tensor_test.hpp"

using namespace actorpp;

namespace {

const bool without_stand_in = [] {
  const char* name = std::getenv("TRANSPORT");
  return name == nullptr || name != std::string("strict-nccl");
}();

/// Links between all ranks, whose failure is recorded rather than fatal.
struct Rig {
  void await_failure() const {
    poll_until([&] { return failed.load(); });
  }

  testing::StrictGpu gpu{testing::connect_hosts()};
  std::unique_ptr<Transport> hosts = testing::connect_hosts();
  int rank = hosts->rank();
  int ranks = hosts->ranks();
  int next = (rank + 1) % ranks;
  std::string failure;
  std::atomic<bool> failed = false;
  DeviceSetup setup{testing::every_link(ranks), &gpu, [this](at::Device) -> Device& { return gpu; },
                    [this](const std::string& text) {
                      failure = text;
                      failed = true;
                    }};
};

class Gate final : public DeviceEvent {
 public:
  bool reached() const override {
    ++asked;
    return open;
  }
  void wait() const override {}
  double seconds_since(const DeviceEvent& /*earlier*/) const override { return 0; }

  mutable std::atomic<int> asked = 0;
  std::atomic<bool> open = false;
};

Values matrix_of(double value) {
  Values values;
  values.set("hidden", at::full({50, 200}, value, at::kFloat));
  return values;
}

}  // namespace

TEST_CASE("all ranks launch their transfers in one order, however the messages interleave") {
  constexpr int ranks = 4;
  constexpr int transfers = 40;
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::vector<LaunchOrder<int>> orders;
    orders.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) orders.emplace_back(rank);
    std::vector<std::function<void()>> events;
    for (int id = 0; id < transfers; ++id) {
      const int from = static_cast<int>(random() % ranks);
      const int to = static_cast<int>((from + 1 + random() % (ranks - 1)) % ranks);
      events.emplace_back([&, from, to, id] {
        events.emplace_back([&, from, to, id, proposal = orders[from].propose(id)] {
          events.emplace_back([&, from, to, proposal, time = orders[to].grant(proposal, id)] {
            orders[from].granted(proposal, time, to);
          });
        });
      });
    }
    std::vector<std::deque<int>> launched(ranks);
    while (!events.empty()) {
      std::swap(events[random() % events.size()], events.back());
      const std::function<void()> event = events.back();
      events.pop_back();
      event();
      for (int rank = 0; rank < ranks; ++rank) {
        while (const auto id = orders[rank].next()) launched[rank].push_back(*id);
      }
    }
    // Each GPU runs one kernel at a time, which ends when both ends run it.
    int ended = 0;
    for (int trial = 0; trial < transfers * ranks * ranks; ++trial) {
      std::deque<int>& one = launched[trial % ranks];
      std::deque<int>& other = launched[trial / ranks % ranks];
      if (&one == &other || one.empty() || other.empty() || one.front() != other.front()) continue;
      one.pop_front();
      other.pop_front();
      ++ended;
    }
    CHECK_MESSAGE(ended == transfers, "seed ", seed);
  }
}

TEST_CASE("a tensor goes over its link, and only once it is computed" *
          doctest::skip(without_stand_in)) {
  Rig rig;
  auto transport = make_device_transport(std::move(rig.hosts), rig.setup);
  std::promise<Parcel> arrived;
  transport->listen([&](Parcel parcel) { arrived.set_value(std::move(parcel)); });
  transport->all_gather({});

  const auto gate = std::make_shared<Gate>();
  const Values values = matrix_of(0);
  transport->send(rig.next, {"", values, gate});
  poll_until([&] { return gate->asked > 20; });
  values.at("hidden").fill_(7);
  gate->open = true;

  const Parcel parcel = arrived.get_future().get();
  parcel.ready->wait();
  CHECK(parcel.values.at("hidden").equal(matrix_of(7).at("hidden")));
  transport.reset();
  CHECK(rig.gpu.transfers() == 2 * (rig.ranks - 1) + 2);  // a greeting on each link, and these two
  CHECK(rig.gpu.unclosed() == 0);
  CHECK_FALSE(rig.failed);
}

TEST_CASE("an error in the background aborts every communicator, and is fatal" *
          doctest::skip(without_stand_in)) {
  Rig rig;
  const auto transport = make_device_transport(std::move(rig.hosts), rig.setup);
  CHECK(rig.gpu.unclosed() == 2 * (rig.ranks - 1));
  rig.gpu.break_down("the cable is out");
  rig.await_failure();
  CHECK(rig.gpu.unclosed() == 0);
  CHECK(rig.failure.starts_with("rank " + std::to_string(rig.rank) + ": NCCL's link from rank"));
  CHECK(rig.failure.ends_with("failed: the cable is out"));
}

TEST_CASE("the stand-in refuses a receive of the wrong size" * doctest::skip(without_stand_in)) {
  Rig rig;
  const at::Tensor buffer = at::full({1 + rig.rank}, 0, at::kFloat);
  NcclLinks links(rig.setup, *rig.hosts);
  rig.hosts->all_gather({});
  if (rig.rank < 2) {
    links.transfer(links.find({{0}, {1}}).value(), {buffer})->wait();
    rig.await_failure();
    CHECK(rig.failure.ends_with("differ in size"));
  }
  rig.hosts->all_gather({});
}
