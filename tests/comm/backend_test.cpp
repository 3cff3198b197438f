#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>

#include <array>
#include <atomic>
#include <mutex>

#include "comm/mpi_node.hpp"
#include "comm/nccl_backend.hpp"
#include "device/cuda_module.hpp"
#include "protocol/group_machine.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensor_test.hpp"

namespace actorpp::testing {
namespace {

/// NCCL, with its communicators counted and a fault that a test can switch on.
struct WatchedNccl final : Nccl {
  int version() override { return real.version(); }
  std::string unique_id() override { return real.unique_id(); }
  Communicator open(const std::string& id, int rank, int size) override {
    ++unclosed;
    return real.open(id, rank, size);
  }
  void all_reduce(Communicator communicator, const at::Tensor& output, const at::Tensor& input,
                  bool maximum, Stream& stream) override {
    real.all_reduce(communicator, output, input, maximum, stream);
  }
  void reduce_scatter(Communicator communicator, const at::Tensor& output, const at::Tensor& input,
                      const ComputedList<Range>& shards, Stream& stream) override {
    real.reduce_scatter(communicator, output, input, shards, stream);
  }
  void all_gather(Communicator communicator, const at::Tensor& whole,
                  const ComputedList<Range>& shards, int rank, Stream& stream) override {
    real.all_gather(communicator, whole, shards, rank, stream);
  }
  void send_receive(Communicator communicator, std::span<const Transfer> sends,
                    std::span<const Transfer> receives, Stream& stream) override {
    real.send_receive(communicator, sends, receives, stream);
  }
  bool ready(Communicator communicator) override {
    if (broken) throw std::runtime_error("the cable is out");
    return real.ready(communicator);
  }
  void abort(Communicator communicator) override {
    real.abort(communicator);
    --unclosed;
  }

  Nccl& real = cuda_module().nccl();
  std::atomic<int> unclosed = 0;
  std::atomic<bool> broken = false;
};

/// One replica a rank, without actors. An abort is recorded rather than fatal.
struct Replica {
  Replica() {
    stream->enter();
    transport->listen([this](Parcel parcel) { deliver(from_parcel(std::move(parcel))); });
    transport->barrier();
  }
  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): a lost rank ends the test program
  ~Replica() {
    transport->barrier();
    transport->listen(nullptr);
  }

  void post(protocol::Envelope envelope) {
    if (envelope.to.index == rank) return deliver(std::move(envelope));
    transport->send(envelope.to.index, to_parcel(envelope));
  }
  void deliver(protocol::Envelope envelope) {
    if (envelope.to.role == protocol::Role::Inbox) {
      return inbox.put(std::get<protocol::Awaited>(envelope.message), envelope.payload);
    }
    const std::scoped_lock lock(mutex);
    for (protocol::Envelope& each : machine.receive(std::move(envelope))) post(std::move(each));
    stream->enter();
  }

  std::unique_ptr<CommBackend> over_nccl(Nccl& nccl, NcclOptions options = {}) const {
    return make_nccl_backend(context, *stream, nccl, layout, rank, options);
  }
  GroupSpec all() const { return mesh_group(layout, rank, GroupKind::DataParallel); }

  std::unique_ptr<Transport> transport = connect_ranks();
  int rank = transport->rank();
  int ranks = transport->ranks();
  Layout layout{.ranks = ranks, .replicas = ranks, .schedule = make_schedule("1f1b", {})};
  at::Device device = device_of_rank(rank);
  std::unique_ptr<Stream> stream = device_of(device).make_stream(Device::Priority::Compute);
  std::unique_ptr<Stream> group_stream = device_of(device).make_stream(Device::Priority::Transfer);
  std::recursive_mutex mutex;
  protocol::GroupMachine machine{rank};
  Inbox inbox;
  ProgressMonitor monitor;
  std::string failure;
  std::atomic<bool> aborted = false;
  WorkerContext context{[this](protocol::Envelope envelope) { post(std::move(envelope)); },
                        {},
                        [this](const std::string& text) {
                          failure = text;
                          aborted = true;
                        },
                        &inbox,
                        &monitor,
                        group_stream.get()};
};

/// Small whole numbers, whose sums are exact in any order and in bf16.
void check_collectives(ProcessGroup& group, int64_t rows, const at::TensorOptions& options) {
  const auto of = [&](int member) {
    return at::arange(rows * 2).add(member).remainder(7).view({rows, 2}).to(options);
  };
  const at::Tensor sum = of(0);
  const at::Tensor largest = of(0);
  for (int member = 1; member < group.size(); ++member) {
    sum.add_(of(member));
    largest.clamp_min_(of(member));
  }
  const int rank = group.rank();
  const auto shards = split_rows(rows, group.size());
  const auto own = [&](const at::Tensor& whole) { return rows_of(whole, shards[rank]); };
  CHECK(group.all_reduce(of(rank), of(9)).wait().equal(sum.add(of(9))));
  CHECK(group.reduce_scatter(of(rank), shards, own(of(9))).wait().equal(own(sum.add(of(9)))));
  CHECK(group.all_gather(own(sum), shards).wait().equal(sum));
  const int before = (rank + group.size() - 1) % group.size();
  CHECK(group.send_receive(of(rank), (rank + 1) % group.size(), before, rows)
            .wait()
            .equal(of(before)));

  // In place, and all under way at once.
  const std::array tensors = {of(rank), of(rank), own(of(9)).clone(), of(9)};
  own(tensors[3]).copy_(own(sum));
  using enum CollectiveKind;
  std::array works = {
      group.start({AllReduce, tensors[0], shards, true, ReduceOp::Max}, nullptr),
      group.start({ReduceScatter, tensors[1], shards, true}, nullptr),
      group.start({ReduceScatter, of(rank), shards, true, ReduceOp::Sum, tensors[2]}, nullptr),
      group.start({AllGather, tensors[3], shards, true}, nullptr)};
  for (Work& work : works) work.wait_all();
  CHECK(tensors[0].equal(largest));
  CHECK(own(tensors[1]).equal(own(sum)));
  CHECK(tensors[2].equal(own(sum.add(of(9)))));
  CHECK(tensors[3].equal(sum));
}

TEST_CASE("every backend's collectives take even, uneven and empty shards") {
  for (const bool native : {false, true}) {
    Replica replica;
    if (replica.ranks == 1 || (native && !replica.device.is_cpu() && !uses_nccl())) continue;
    const MpiGroups groups = native && !uses_nccl()
                                 ? split_mpi_groups(*replica.transport, replica.layout, {})
                                 : MpiGroups();
    const auto backend =
        uses_nccl() ? replica.over_nccl(cuda_module().nccl(), {.native = native})
                    : std::make_unique<CommBackend>(replica.context, *replica.stream, groups);
    backend->open();
    const auto group = backend->make_group(replica.all());
    for (const int64_t rows : {0, 1, 12, 9001}) {
      for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
        INFO("native ", native, ", rows ", rows, ", ", c10::toString(type));
        check_collectives(*group, rows, at::TensorOptions(type).device(replica.device));
      }
    }
    replica.transport->barrier();
    replica.inbox.close();
    replica.transport->barrier();
    CHECK_FALSE(replica.aborted);
  }
}

}  // namespace

TEST_SUITE_BEGIN("NCCL" * doctest::skip(!testing::uses_nccl()));

TEST_CASE("an error in the background aborts the communicators, and then the job") {
  Replica replica;
  WatchedNccl nccl;
  const auto backend = replica.over_nccl(nccl);
  backend->open();
  CHECK(nccl.unclosed == 1);
  replica.transport->barrier();
  nccl.broken = true;
  poll_until([&] { return replica.aborted.load(); });
  CHECK(nccl.unclosed == 0);
  CHECK(replica.failure.starts_with("NCCL's data-parallel communicator failed: the cable is out"));
}

TEST_CASE("a communicator that another member never opens is given up") {
  Replica replica;
  WatchedNccl nccl;
  if (replica.rank != 0) return;
  CHECK_THROWS_WITH(replica.over_nccl(nccl, {.opening_seconds = 0.5})->open(),
                    doctest::Contains("data-parallel communicator did not end within 0.5 s"));
  CHECK(nccl.unclosed == 0);
}

TEST_CASE("a kernel that no peer joins shows in the heartbeat, and ends with the job") {
  Replica replica;
  const auto backend = replica.over_nccl(cuda_module().nccl());
  backend->open();
  const auto group = backend->make_group(replica.all());
  const at::Tensor ones = at::ones({4}, replica.device);
  CHECK(group->all_reduce(ones).wait().sum().item<float>() == 4 * replica.ranks);
  if (replica.rank == 0) group->all_reduce(ones).wait();
  replica.transport->barrier();
  CHECK((replica.monitor.progress().state == ProgressMonitor::State::WaitingForNccl) ==
        (replica.rank == 0));
  replica.inbox.close();
  replica.stream->finish();
  replica.transport->barrier();
}

TEST_SUITE_END();

}  // namespace actorpp::testing
