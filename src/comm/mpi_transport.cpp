#include "comm/mpi_transport.hpp"

#include <fmt/format.h>

#include <atomic>
#include <list>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "actorpp/error.hpp"
#include "comm/mpi_calls.hpp"
#include "comm/mpi_collective.hpp"
#include "comm/mpi_node.hpp"
#include "comm/packing.hpp"
#include "protocol/liveness.hpp"

namespace actorpp {
namespace {

// A parcel is a head and then its bodies. An empty head is a heartbeat. Bodies from one rank are
// matched in the order of their heads, which MPI keeps for each tag.
constexpr int head_tag = 1;
constexpr int body_tag = 2;

/// MPI counts in int.
int count_of(size_t bytes) {
  if (std::in_range<int>(bytes)) return static_cast<int>(bytes);
  throw RunError(
      fmt::format("the ranks would exchange {} bytes at once, and MPI takes 2 GB", bytes));
}

/// With the total at the end.
std::vector<int> offsets_of(const std::vector<int>& sizes) {
  std::vector<int> offsets = {0};
  for (const int size : sizes)
    offsets.push_back(count_of(static_cast<size_t>(offsets.back()) + size));
  return offsets;
}

struct Transfer {
  Packed packed;
  std::vector<MPI_Request> requests;
  bool opened = false;  // incoming: the head has been read, and the bodies asked for

  bool done() {
    int flag = 0;
    std::vector<MPI_Status> statuses(requests.size());
    check_mpi(
        MPI_Testall(static_cast<int>(requests.size()), requests.data(), &flag, statuses.data()));
    return flag != 0;
  }
};

struct Communicator {
  explicit Communicator(MPI_Comm parent) {
    check_mpi(MPI_Comm_dup(parent, &handle));
    check_mpi(MPI_Comm_rank(handle, &rank));
    check_mpi(MPI_Comm_size(handle, &ranks));
  }
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() { MPI_Comm_free(&handle); }  // a failure only leaks the handle

  MPI_Comm handle = MPI_COMM_NULL;
  int rank = 0;
  int ranks = 0;
};

class MpiTransport final : public Transport {
 public:
  MpiTransport(MPI_Comm parent, double timeout_seconds, FatalHandler fatal)
      : world_(parent),
        node_(world_.handle),
        bell_(*node_.doorbell(world_.rank)),
        timeout_seconds_(timeout_seconds),
        fatal_(std::move(fatal)),
        liveness_(world_.rank, world_.ranks, timeout_seconds, steady_seconds()),
        progress_([this] { run(); }) {}

  ~MpiTransport() override {
    // No rank sends after it has first counted, so a sum of 0 means that every parcel has come.
    int64_t missing = 0;
    const auto count_missing = [&](MPI_Request* request) {
      beating_ = false;
      for (const int receiver : send_queued()) ring(receiver);
      bell_.ring();
      missing = sent_ - received_;
      check_mpi(
          MPI_Iallreduce(MPI_IN_PLACE, &missing, 1, MPI_INT64_T, MPI_SUM, world_.handle, request));
    };
    while (collective(count_missing) && missing != 0) continue;
    poll_until([&] {
      const std::scoped_lock lock(mutex_);
      return !busy() || !lost_.empty();
    });
    running_ = false;
    bell_.ring();
    progress_.join();
    // After a failure some collectives never end, and MPI cannot cancel them or forget their
    // buffers.
    if (!collectives_.empty()) {
      std::ignore = std::make_unique<decltype(collectives_)>(std::move(collectives_)).release();
    }
    for (MPI_Comm& group : groups_) MPI_Comm_free(&group);
  }

  int rank() const override { return world_.rank; }
  int ranks() const override { return world_.ranks; }
  double now() const override { return steady_seconds() - node_.clock_origin(); }

  void send(int rank, Parcel parcel) override {
    Packed packed = pack(parcel);
    {
      const std::scoped_lock lock(queue_mutex_);
      queued_.emplace_back(rank, std::move(packed));
    }
    // The progress thread may be in the middle of a long copy, and then it sends this too.
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return bell_.ring();
    std::vector<int> receivers;
    or_lose([&] { receivers = send_queued(); });
    const bool left = outgoing_.empty();
    lock.unlock();
    for (const int receiver : receivers) ring(receiver);
    if (!left) bell_.ring();
  }

  void listen(Listener listener) override {
    const std::scoped_lock lock(listener_mutex_);
    listener_ = std::move(listener);
  }

  void attend(const std::function<bool()>& done, double seconds) override {
    const double end = steady_seconds() + seconds;
    bell_.attend();
    uint32_t rings = bell_.rings();
    Progress progress = advance();
    while (!done() && steady_seconds() < end) {
      if (!must_poll(progress) && bell_.rings() == rings) continue;
      rings = bell_.rings();
      progress = advance();
    }
    bell_.leave();
    if (progress.busy || bell_.rings() != rings) bell_.ring();
  }
  double cores() const override { return node_.cores() / node_.ranks(); }

  std::vector<std::string> gather(const std::string& text) override {
    const int size = count_of(text.size());
    std::vector<int> sizes(rank() == 0 ? ranks() : 0);
    complete([&](MPI_Request* request) {
      check_mpi(
          MPI_Igather(&size, 1, MPI_INT, sizes.data(), 1, MPI_INT, 0, world_.handle, request));
    });
    const std::vector<int> offsets = offsets_of(sizes);
    std::string joined(offsets.back(), '\0');
    complete([&](MPI_Request* request) {
      check_mpi(MPI_Igatherv(text.data(), size, MPI_CHAR, joined.data(), sizes.data(),
                             offsets.data(), MPI_CHAR, 0, world_.handle, request));
    });
    std::vector<std::string> texts(sizes.size());
    for (size_t from = 0; from < texts.size(); ++from) {
      texts[from] = joined.substr(offsets[from], sizes[from]);
    }
    return texts;
  }

  std::string broadcast(std::string text) override {
    int size = count_of(text.size());
    complete([&](MPI_Request* request) {
      check_mpi(MPI_Ibcast(&size, 1, MPI_INT, 0, world_.handle, request));
    });
    text.resize(size);
    if (size == 0) return text;
    complete([&](MPI_Request* request) {
      check_mpi(MPI_Ibcast(text.data(), size, MPI_CHAR, 0, world_.handle, request));
    });
    return text;
  }

  std::string scatter(const std::vector<std::string>& texts) override {
    std::vector<int> sizes;
    std::string joined;
    for (const std::string& text : texts) {
      sizes.push_back(count_of(text.size()));
      joined += text;
    }
    const std::vector<int> offsets = offsets_of(sizes);
    int size = 0;
    complete([&](MPI_Request* request) {
      check_mpi(
          MPI_Iscatter(sizes.data(), 1, MPI_INT, &size, 1, MPI_INT, 0, world_.handle, request));
    });
    std::string own(size, '\0');
    complete([&](MPI_Request* request) {
      check_mpi(MPI_Iscatterv(joined.data(), sizes.data(), offsets.data(), MPI_CHAR, own.data(),
                              size, MPI_CHAR, 0, world_.handle, request));
    });
    return own;
  }

  MpiCollectives split(int color) override {
    barrier();  // so that no rank waits long in the blocking call, and misses its heartbeats
    const std::scoped_lock lock(mutex_);
    MPI_Comm handle = MPI_COMM_NULL;
    check_mpi(MPI_Comm_split(world_.handle, color, rank(), &handle));
    groups_.push_back(handle);
    return [this, handle](const NativeCall& call, Parcel end) {
      const std::scoped_lock starting(mutex_);
      collectives_.emplace_back(std::piecewise_construct, std::tie(call, handle),
                                std::tuple(std::move(end)));
      bell_.ring();
    };
  }

 private:
  void complete(const std::function<void(MPI_Request*)>& begin) {
    if (!collective(begin)) throw RunError(lost_);
  }

  /// False if a rank is lost, so that it cannot end.
  bool collective(const std::function<void(MPI_Request*)>& begin) {
    MPI_Request request = MPI_REQUEST_NULL;
    {
      const std::scoped_lock lock(mutex_);
      or_lose([&] { begin(&request); });
    }
    int done = 0;
    poll_until([&] {
      const std::scoped_lock lock(mutex_);
      if (lost_.empty()) or_lose([&] { check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE)); });
      return done != 0 || !lost_.empty();
    });
    return done != 0;
  }

  /// Needs `mutex_`. Only the first loss is reported.
  void lose(std::string text) {
    if (!lost_.empty()) return;
    lost_ = std::move(text);
    fatal_(lost_);
  }

  /// Needs `mutex_`. After an MPI call has failed, this rank cannot be reached.
  template <class Calls>
  void or_lose(const Calls& calls) {
    try {
      calls();
    } catch (const RunError& error) {
      lose(fmt::format("rank {} is lost: {}", rank(), error.what()));
    }
  }

  void ring(int rank) {
    if (Doorbell* bell = node_.doorbell(rank)) bell->ring();
  }

  /// Returns the ranks to ring.
  std::vector<int> send_queued() {
    std::unique_lock lock(queue_mutex_);
    auto parcels = std::exchange(queued_, {});
    lock.unlock();
    std::vector<int> receivers;
    for (auto& [rank, packed] : parcels) {
      start_sending(rank, std::move(packed));
      receivers.push_back(rank);
    }
    return receivers;
  }

  void start_sending(int rank, Packed packed) {
    Transfer& transfer = outgoing_.emplace_back(Transfer{std::move(packed)});
    const auto start = [&](std::span<char> memory, int tag) {
      check_mpi(MPI_Isend(memory.data(), static_cast<int>(memory.size()), MPI_BYTE, rank, tag,
                          world_.handle, &transfer.requests.emplace_back()));
    };
    start(transfer.packed.head, head_tag);
    for (const std::span<char> body : transfer.packed.bodies) start(body, body_tag);
    ++sent_;
    node_.note_peer(rank);
    if (Doorbell* bell = node_.doorbell(rank)) bell->announce();
    if (transfer.done()) outgoing_.pop_back();
  }

  bool accept_head() {
    int found = 0;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Status status{};
    check_mpi(MPI_Improbe(MPI_ANY_SOURCE, head_tag, world_.handle, &found, &message, &status));
    if (found == 0) return false;
    int size = 0;
    check_mpi(MPI_Get_count(&status, MPI_BYTE, &size));
    Transfer& transfer = incoming_[status.MPI_SOURCE].emplace_back();
    transfer.packed.head.resize(size);
    check_mpi(MPI_Imrecv(transfer.packed.head.data(), size, MPI_BYTE, &message,
                         &transfer.requests.emplace_back()));
    liveness_.heard_from(status.MPI_SOURCE);
    ++received_;
    node_.note_peer(status.MPI_SOURCE);
    if (node_.doorbell(status.MPI_SOURCE) != nullptr) ++received_on_node_;
    return true;
  }

  void open_heads(int source, std::list<Transfer>& queue) {
    for (Transfer& transfer : queue) {
      if (transfer.opened) continue;
      if (!transfer.done()) return;
      transfer.opened = true;
      if (transfer.packed.head.empty()) continue;
      Packed unpacked = unpack(transfer.packed.head);
      transfer.packed.parcel = std::move(unpacked.parcel);
      for (const std::span<char> body : unpacked.bodies) {
        check_mpi(MPI_Irecv(body.data(), static_cast<int>(body.size()), MPI_BYTE, source, body_tag,
                            world_.handle, &transfer.requests.emplace_back()));
      }
    }
  }

  /// Returns whether anything moved.
  bool poll(std::vector<Parcel>& arrived) {
    bool moved = false;
    while (accept_head()) moved = true;
    for (auto& [source, queue] : incoming_) {
      open_heads(source, queue);
      for (; !queue.empty() && queue.front().opened && queue.front().done(); queue.pop_front()) {
        Packed& packed = queue.front().packed;
        if (!packed.head.empty()) arrived.push_back(std::move(packed.parcel));
        moved = true;
      }
    }
    std::erase_if(incoming_, [](const auto& entry) { return entry.second.empty(); });
    const size_t ended = collectives_.remove_if([&](auto& each) {
      if (!each.first.test()) return false;
      arrived.push_back(std::move(each.second));
      return true;
    });
    moved |= ended > 0;
    return outgoing_.remove_if([](Transfer& transfer) { return transfer.done(); }) > 0 || moved;
  }

  bool busy() const {
    return !outgoing_.empty() || !incoming_.empty() || received_on_node_ != bell_.announced();
  }

  void keep_watch() {
    const protocol::Liveness::Verdict verdict = liveness_.tick(steady_seconds());
    if (verdict.lost) {
      lose(
          fmt::format("rank {} is lost: rank {} has had no heartbeat from it for {} s "
                      "(supervisor.timeout)",
                      *verdict.lost, rank(), timeout_seconds_));
    }
    if (!beating_) return;
    for (const int other : verdict.beat) start_sending(other, {});
  }

  struct Progress {
    bool moved = false;
    bool busy = false;
  };

  Progress advance() {
    try {
      // Held from the poll on, so that two threads cannot deliver out of order.
      const std::scoped_lock delivering(listener_mutex_);
      std::vector<Parcel> arrived;
      Progress progress;
      {
        const std::scoped_lock lock(mutex_);
        for (const int receiver : send_queued()) ring(receiver);
        progress.moved = poll(arrived);
        // A probe may only fetch a head, for the next probe to find.
        if (arrived.empty() && busy() && poll(arrived)) progress.moved = true;
        keep_watch();
        progress.busy = busy() || !collectives_.empty();
      }
      for (Parcel& parcel : arrived) {
        if (listener_) listener_(std::move(parcel));
      }
      return progress;
    } catch (const std::exception& error) {
      running_ = false;
      const std::scoped_lock lock(mutex_);
      lose(fmt::format("rank {} cannot receive: {}", rank(), error.what()));
      return {};
    }
  }

  /// Ranks on other nodes cannot ring.
  bool must_poll(const Progress& progress) const {
    return progress.busy || node_.ranks() < ranks();
  }

  void run() {
    double moved_at = steady_seconds();
    while (running_) {
      const uint32_t rings = bell_.rings();
      const Progress progress = advance();
      if (progress.moved) moved_at = steady_seconds();
      bell_.wait(rings, must_poll(progress) ? poll_pause_seconds(steady_seconds() - moved_at)
                                            : liveness_.interval_seconds() / 2);
      if (bell_.rings() != rings) moved_at = steady_seconds();
    }
  }

  Communicator world_;
  MpiNode node_;
  Doorbell& bell_;
  double timeout_seconds_;
  FatalHandler fatal_;

  std::mutex mutex_;  // around every MPI call, and the members up to the next gap
  protocol::Liveness liveness_;
  bool beating_ = true;
  std::string lost_;  // set once, when a rank is
  std::list<Transfer> outgoing_;
  std::map<int, std::list<Transfer>> incoming_;  // by source, in order
  int64_t sent_ = 0;
  int64_t received_ = 0;
  uint32_t received_on_node_ = 0;
  std::vector<MPI_Comm> groups_;
  std::list<std::pair<MpiCollective, Parcel>> collectives_;  // each with the parcel of its end

  std::mutex queue_mutex_;
  std::vector<std::pair<int, Packed>> queued_;  // with their ranks, for whoever gets `mutex_` next

  std::mutex listener_mutex_;  // taken before `mutex_`
  Listener listener_;

  std::atomic<bool> running_ = true;
  std::thread progress_;
};

}  // namespace

std::unique_ptr<Transport> make_mpi_transport(MPI_Comm communicator, double timeout_seconds,
                                              FatalHandler fatal) {
  return std::make_unique<MpiTransport>(communicator, timeout_seconds, std::move(fatal));
}

}  // namespace actorpp
