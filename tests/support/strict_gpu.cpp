#include "tests/support/strict_gpu.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <fmt/format.h>

#include <cstring>

namespace actorpp::testing {
namespace {

// Only there to turn a hang into a failure.
constexpr std::chrono::seconds patience{40};

class KernelEnd final : public DeviceEvent {
 public:
  explicit KernelEnd(std::shared_future<void> end) : end_(std::move(end)) {}
  bool reached() const override {
    return end_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }
  void wait() const override { end_.wait(); }
  double seconds_since(const DeviceEvent& /*earlier*/) const override { return 0; }

 private:
  std::shared_future<void> end_;
};

struct KernelStream final : Stream {
  void enter() override {}
  Mark mark() override { return last; }
  void await(const Mark& mark) override {
    if (mark) mark->wait();
  }
  at::Tensor adopt(const at::Tensor& tensor) override { return tensor; }

  Mark last;
};

at::Tensor number(size_t value) {
  return at::scalar_tensor(static_cast<int64_t>(value), at::kLong);
}

}  // namespace

StrictGpu::StrictGpu(std::unique_ptr<Transport> wire)
    : wire_(std::move(wire)), runner_([this](const std::stop_token& stop) { run_kernels(stop); }) {
  wire_->listen([this](const Parcel& parcel) {
    const std::scoped_lock lock(mutex_);
    heard_[parcel.header] = parcel.values.at("content");
    changed_.notify_all();
  });
  wire_->all_gather({});
}

StrictGpu::~StrictGpu() { wire_->listen(nullptr); }

std::unique_ptr<Stream> StrictGpu::make_stream(Priority /*priority*/) {
  return std::make_unique<KernelStream>();
}

std::string StrictGpu::unique_id() { return fmt::format("{} {}", wire_->rank(), ids_++); }

Nccl::Communicator StrictGpu::open(const std::string& id, End end) {
  Channel channel{id, end, std::stoi(id)};
  if (end == End::Receiver) {
    require(channel.peer != wire_->rank(), "two ranks on one GPU");
    tell(channel, "rank", number(wire_->rank()));
  } else {
    channel.peer = hear(channel, "rank").item<int>();
  }
  meet(channel, "open");
  const std::scoped_lock lock(mutex_);
  return &channels_.emplace_back(channel);
}

void StrictGpu::send(Communicator communicator, const void* data, size_t bytes, Stream& stream) {
  Channel& channel = *static_cast<Channel*>(communicator);
  launch(channel, End::Sender, stream, [this, &channel, data, bytes](const std::string& topic) {
    const auto wanted = hear(channel, topic).item<int64_t>();
    const at::Tensor content = at::empty({static_cast<int64_t>(bytes)}, at::kByte);
    std::memcpy(content.data_ptr(), data, bytes);
    tell(channel, topic, content);
    require(wanted == content.numel(), "a send and its receive differ in size");
  });
}

void StrictGpu::receive(Communicator communicator, void* data, size_t bytes, Stream& stream) {
  Channel& channel = *static_cast<Channel*>(communicator);
  std::memset(data, 0xff, bytes);  // NaN, for whoever reads too soon
  launch(channel, End::Receiver, stream, [this, &channel, data, bytes](const std::string& topic) {
    tell(channel, topic, number(bytes));
    const at::Tensor content = hear(channel, topic);
    require(content.nbytes() == bytes, "a send and its receive differ in size");
    std::memcpy(data, content.data_ptr(), bytes);
  });
}

void StrictGpu::launch(Channel& channel, End end, Stream& stream,
                       std::function<void(std::string)> kernel) {
  require(channel.end == end, "a transfer against the link's direction");
  if (channel.launched == 0) {
    meet(channel, "connect");
    channel.stream = &stream;
  }
  require(channel.stream == &stream, "one communicator on two streams");
  std::unique_lock lock(mutex_);
  const bool open = channel.open;
  auto& task = kernels_.emplace_back(
      [this, &channel, kernel = std::move(kernel), topic = std::to_string(channel.launched++)] {
        kernel(topic);
        ++transfers_;
        const std::scoped_lock held(mutex_);
        ++channel.ended;
      });
  dynamic_cast<KernelStream&>(stream).last = std::make_shared<KernelEnd>(task.get_future());
  changed_.notify_all();
  lock.unlock();
  require(open, "a transfer on a communicator that has gone");
}

void StrictGpu::run_kernels(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return !kernels_.empty(); })) {
    std::packaged_task<void()> kernel = std::move(kernels_.front());
    kernels_.pop_front();
    lock.unlock();
    kernel();
    lock.lock();
  }
}

std::optional<std::string> StrictGpu::error(Communicator /*communicator*/) {
  const std::scoped_lock lock(mutex_);
  return error_;
}

void StrictGpu::abort(Communicator communicator) {
  const std::scoped_lock lock(mutex_);
  static_cast<Channel*>(communicator)->open = false;
  changed_.notify_all();
}

void StrictGpu::close(Communicator communicator) {
  const Channel& channel = *static_cast<Channel*>(communicator);
  std::unique_lock lock(mutex_);
  const bool idle = channel.open && channel.ended == channel.launched;
  lock.unlock();
  require(idle, "closing a communicator that is busy, or has gone");
  meet(channel, "close");
  abort(communicator);
}

void StrictGpu::break_down(const std::string& text) {
  const std::scoped_lock lock(mutex_);
  if (!error_) error_ = text;
}

int StrictGpu::unclosed() const {
  const std::scoped_lock lock(mutex_);
  return static_cast<int>(std::ranges::count(channels_, true, &Channel::open));
}

void StrictGpu::tell(const Channel& channel, const std::string& topic, at::Tensor content) {
  Parcel parcel{channel.id + " " + topic};
  parcel.values.set("content", std::move(content));
  wire_->send(channel.peer, std::move(parcel));
}

at::Tensor StrictGpu::hear(const Channel& channel, const std::string& topic) {
  const std::string key = channel.id + " " + topic;
  std::unique_lock lock(mutex_);
  const auto came = [&] { return !error_ && heard_.contains(key); };
  changed_.wait_for(lock, patience, [&] { return came() || !channel.open; });
  at::Tensor content = came() ? heard_.extract(key).mapped() : at::Tensor();
  lock.unlock();
  require(content.defined(), "deadlock: the other end never came to " + key);
  return content;
}

void StrictGpu::meet(const Channel& channel, const std::string& topic) {
  tell(channel, topic, number(0));
  hear(channel, topic);
}

void StrictGpu::require(bool condition, const std::string& text) {
  if (condition) return;
  break_down(text);
  throw std::logic_error(text);
}

}  // namespace actorpp::testing
