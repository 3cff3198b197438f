#include "comm/nccl_links.hpp"

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <algorithm>
#include <condition_variable>
#include <future>
#include <numeric>

#include "protocol/bytes.hpp"

namespace actorpp {
namespace {

using namespace std::chrono_literals;

constexpr auto watch_interval = 100ms;
constexpr auto abort_patience = 3s;

/// Every link's id, each made by its sender.
std::map<int, std::string> exchange_ids(const DeviceSetup& setup, Transport& bootstrap) {
  std::string mine;
  for (int link = 0; link < std::ssize(setup.links); ++link) {
    if (setup.links[link].from.rank != bootstrap.rank()) continue;
    protocol::write_bytes(mine, link);
    protocol::write_bytes(mine, setup.nccl->unique_id());
  }
  std::map<int, std::string> ids;
  for (std::string_view theirs : bootstrap.all_gather(mine)) {
    while (!theirs.empty()) {
      const auto link = protocol::read_bytes<int>(theirs);
      ids[link] = protocol::read_bytes<std::string>(theirs);
    }
  }
  return ids;
}

/// Opening and closing block, so all ranks go in this order. Pairs of ranks with the same
/// exclusive or are disjoint, and go at the same time.
std::vector<int> global_order(const std::vector<Link>& links) {
  std::vector<int> order(links.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {},
                           [&](int link) { return links[link].from.rank ^ links[link].to.rank; });
  return order;
}

}  // namespace

NcclLinks::NcclLinks(const DeviceSetup& setup, Transport& bootstrap)
    : setup_(&setup), rank_(bootstrap.rank()) {
  try {
    const std::map<int, std::string> ids = exchange_ids(setup, bootstrap);
    for (const int link : global_order(setup.links)) open(link, ids.at(link));
  } catch (const std::exception& error) {
    fail(fmt::format(
        "cannot open NCCL's links: {}\nNCCL_DEBUG=INFO tells more, and parallel.transport = "
        "\"mpi\" does without NCCL",
        error.what()));
    return;
  }
  if (!ends_.empty()) watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

void NcclLinks::open(int link, const std::string& id) {
  const auto& [from, to] = setup_->links[link];
  if (from.rank != rank_ && to.rank != rank_) return;
  const bool sends = from.rank == rank_;
  const at::Device device = sends ? from.device : to.device;
  End end{sends ? Nccl::End::Sender : Nccl::End::Receiver,
          setup_->device(device).make_stream(Device::Priority::Transfer)};
  end.stream->enter();
  end.communicator = setup_->nccl->open(id, end.role);
  ends_[link] = std::move(end);

  const at::Tensor greeting = at::empty({1}, at::TensorOptions(at::kFloat).device(device));
  if (const Mark done = transfer(link, {greeting})) done->wait();
}

std::optional<int> NcclLinks::find(const Link& link) const {
  for (const auto& [index, end] : ends_) {
    if (setup_->links[index] == link) return index;
  }
  return std::nullopt;
}

void NcclLinks::enter(int link) { ends_.at(link).stream->enter(); }

Mark NcclLinks::transfer(int link, const std::vector<at::Tensor>& tensors) {
  const std::scoped_lock lock(calls_);
  if (failed_) throw std::runtime_error("NCCL's links were aborted");
  const End& end = ends_.at(link);
  for (const at::Tensor& tensor : tensors) {
    if (tensor.nbytes() == 0) continue;
    if (end.role == Nccl::End::Sender) {
      setup_->nccl->send(end.communicator, tensor.const_data_ptr(), tensor.nbytes(), *end.stream);
    } else {
      setup_->nccl->receive(end.communicator, tensor.data_ptr(), tensor.nbytes(), *end.stream);
    }
  }
  return end.stream->mark();
}

void NcclLinks::watch(const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any never;
  while (!never.wait_for(lock, stop, watch_interval,
                         [&] { return stop.stop_requested() || failed_; })) {
    for (const auto& [link, end] : ends_) {
      std::unique_lock asking(asking_);
      if (failed_) return;
      const std::optional<std::string> error = setup_->nccl->error(end.communicator);
      asking.unlock();
      if (error) return fail(fmt::format("{} failed: {}", describe(link), *error));
    }
  }
}

// An abort may wait for another communicator's kernel, or for a dead peer. So all go at once, and
// the job ends whether or not they return.
void NcclLinks::fail(const std::string& text) {
  if (failed_.exchange(true)) return;
  const auto deadline = std::chrono::steady_clock::now() + abort_patience;
  const std::unique_lock calling(calls_, deadline);
  const std::unique_lock asking(asking_, deadline);
  std::vector<std::future<void>> aborts;
  for (const auto& [link, end] : ends_) {
    std::packaged_task<void()> abort(
        [nccl = setup_->nccl, communicator = end.communicator] { nccl->abort(communicator); });
    aborts.push_back(abort.get_future());
    std::thread(std::move(abort)).detach();
  }
  for (const auto& abort : aborts) abort.wait_until(deadline);
  setup_->fatal(fmt::format("rank {}: {}", rank_, text));
}

void NcclLinks::close() {
  watcher_ = {};
  if (failed_) return;
  try {
    for (const int link : global_order(setup_->links)) {
      if (const auto end = ends_.extract(link)) setup_->nccl->close(end.mapped().communicator);
    }
  } catch (const std::exception& error) {
    fail(fmt::format("cannot close NCCL's links: {}", error.what()));
  }
}

std::string NcclLinks::describe(int link) const {
  const auto& [from, to] = setup_->links[link];
  return fmt::format("NCCL's link from rank {} to rank {}", from.rank, to.rank);
}

}  // namespace actorpp
