#include "comm/nccl_backend.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "comm/nccl_communicators.hpp"

namespace actorpp {
namespace {

/// Some or all ranks of a communicator. Tensors are allocated in the compute stream and kept until
/// it has waited, so the allocator may reuse them at once, and the host waits for nothing.
class NcclGroup final : public ProcessGroup {
 public:
  NcclGroup(const GroupSpec& spec, ComputedList<int> peers, bool native,
            NcclCommunicators& communicators, Stream& compute)
      : ProcessGroup(spec.rank, spec.size()),
        kind_(spec.id.kind),
        peers_(std::move(peers)),
        native_(native),
        communicators_(communicators),
        current_(&compute) {}

  Work start(TensorCall call, const DeviceEventPtr& ready) override {
    Stream& stream = communicators_.stream(kind_);
    stream.await(ready);
    if (native_) return start_native(NativeCall(std::move(call), rank()));
    if (!call.in_place) return ProcessGroup::start(std::move(call), nullptr);
    // All rounds at once and in the communicator's stream, so that they overlap compute.
    stream.await(current_->record_event());
    Stream* const compute = std::exchange(current_, &stream);
    stream.enter();
    ProcessGroup::start(call, nullptr).wait();
    (current_ = compute)->enter();
    return after(stream.record_event(), [call] { return std::vector<at::Tensor>(); });
  }

 private:
  Work start_native(const NativeCall& native) {
    const auto call = [&](Nccl& nccl, Nccl::Communicator communicator, Stream& stream) {
      const at::Tensor& input = native.call.input;
      if (native.call.kind == CollectiveKind::AllReduce) {
        nccl.all_reduce(communicator, native.output, input, native.call.op == ReduceOp::Max,
                        stream);
      } else if (native.call.kind == CollectiveKind::ReduceScatter) {
        nccl.reduce_scatter(communicator, native.output, input, native.element_shards, stream);
      } else {
        nccl.all_gather(communicator, native.output, native.element_shards, rank(), stream);
      }
    };
    const bool empty = native.output.numel() == 0 && native.call.input.numel() == 0;
    return after(empty ? nullptr : launch(call), [native] { return native.finish(); });
  }

  Work exchange(std::vector<Outgoing> sends, std::vector<Incoming> receives,
                const at::TensorOptions& options) override {
    std::vector<Nccl::Transfer> outgoing;
    std::vector<Nccl::Transfer> incoming;
    std::vector<at::Tensor> results;
    for (const auto& [member, tensor] : sends) {
      if (tensor.numel() > 0) outgoing.emplace_back(peers_[member], tensor.contiguous());
    }
    for (const auto& [member, sizes] : receives) {
      const at::Tensor& tensor = results.emplace_back(at::empty(sizes, options));
      if (tensor.numel() > 0) incoming.emplace_back(peers_[member], tensor);
    }
    const auto call = [&](Nccl& nccl, Nccl::Communicator communicator, Stream& stream) {
      nccl.send_receive(communicator, outgoing, incoming, stream);
    };
    return after(outgoing.empty() && incoming.empty() ? nullptr : launch(call),
                 [outgoing, results] { return results; });
  }

  template <class Call>
  DeviceEventPtr launch(const Call& call) {
    communicators_.stream(kind_).await(current_->record_event());
    return communicators_.launch(kind_, call);
  }

  /// `finish` holds the tensors that the kernel uses.
  Work after(DeviceEventPtr end, std::function<std::vector<at::Tensor>()> finish) const {
    return Work([stream = current_, end = std::move(end), finish = std::move(finish)] {
      stream->await(end);
      return finish();
    });
  }

  GroupKind kind_;
  ComputedList<int> peers_;  // each member's rank in the communicator
  bool native_;
  NcclCommunicators& communicators_;
  Stream* current_;
};

class NcclBackend final : public CommBackend {
 public:
  NcclBackend(const WorkerContext& context, Stream& stream, Nccl& nccl, const Layout& layout,
              int worker, NcclOptions options)
      : CommBackend(context, stream),
        nccl_(nccl),
        options_(options),
        stage_(layout.stage_of(worker)),
        communicators_(nccl, context) {
    using enum GroupKind;
    for (const GroupKind kind :
         {Tensor, Context, DataParallel, Pipeline, Replicate, Expert, ExpertDataParallel}) {
      if (kind == ExpertDataParallel && layout.expert == 1) continue;
      groups_[kind] = mesh_group(layout, worker, kind);
    }
  }

  void open() override {
    for (const auto& [kind, group] : groups_) {
      if (group.size() == 1) continue;
      communicators_.open(group, broadcast_id(group), stream_.device(), options_.opening_seconds);
    }
  }

  std::unique_ptr<ProcessGroup> make_group(const GroupSpec& spec) override {
    const ComputedList<int>& all = groups_.at(spec.id.kind).workers;
    ComputedList<int> peers = spec.workers.transformed([all](int worker) {
      const auto places = std::views::iota(0, static_cast<int>(all.size()));
      return *std::ranges::lower_bound(places, worker, {}, [&](int place) { return all[place]; });
    });
    // NCCL's collectives take a whole communicator.
    const bool native = options_.native && peers.size() == all.size();
    return std::make_unique<NcclGroup>(spec, std::move(peers), native, communicators_, stream_);
  }

  // Shapes differ from microbatch to microbatch, so a message with the header goes first.
  void send(int stage, protocol::Envelope envelope, Values values) override {
    if (stage == stage_) return CommBackend::send(stage, std::move(envelope), std::move(values));
    Stream& stream = communicators_.stream(GroupKind::Pipeline);
    const auto payload = std::make_shared<TensorPayload>();
    payload->header = transfer_header(values);
    std::vector<Nccl::Transfer> transfers;
    for (const auto& [name, tensor, carries_gradient] : values) {
      payload->values.set(name, tensor.is_cpu() ? tensor : at::empty({0}), carries_gradient);
      if (tensor.is_cpu() || tensor.numel() == 0) continue;
      transfers.emplace_back(stage, stream.adopt(tensor.contiguous()));
    }
    envelope.payload = payload;
    context_.post(std::move(envelope));
    stream.await(stream_.record_event());
    transfer(transfers, {});
  }

  // In the communicator's stream, so that the transfer waits for no earlier compute.
  void receive(int stage, protocol::Envelope& envelope) override {
    if (stage == stage_) return;
    const TensorPayload& sent = tensors_of(envelope.payload);
    communicators_.stream(GroupKind::Pipeline).enter();
    Values values;
    std::vector<Nccl::Transfer> transfers;
    for (auto [name, tensor, carries_gradient] : sent.values) {
      const auto found = std::ranges::find(sent.header, name, &DeviceValue::name);
      if (found != sent.header.end()) {
        tensor = at::empty(found->sizes, at::TensorOptions(found->type).device(stream_.device()));
        if (tensor.numel() > 0) transfers.emplace_back(stage, tensor);
      }
      values.set(name, tensor, carries_gradient);
    }
    stream_.enter();
    envelope.payload = to_payload(std::move(values), transfer({}, transfers));
    envelope.sent_at = HUGE_VAL;  // the header says nothing of when the tensors set out
  }

  void finish_sends() override { stream_.await(std::exchange(last_transfer_, nullptr)); }

  void check_results() override { communicators_.throw_if_failed(); }

 private:
  /// Along a binary tree, so that no member's messages grow with the group.
  std::string broadcast_id(const GroupSpec& spec) {
    const std::unique_ptr<ProcessGroup> group = CommBackend::make_group(spec);
    at::Tensor id;
    if (spec.rank == 0) {
      const std::string made = nccl_.unique_id();
      id = at::tensor(std::vector<uint8_t>(made.begin(), made.end()));
    } else {
      id = group->all_to_all({}, {{(spec.rank - 1) / 2, {}}}, {}).wait();
    }
    for (const int child : {2 * spec.rank + 1, 2 * spec.rank + 2}) {
      if (child < spec.size()) group->all_to_all({{child, id}}, {}, {}).wait_all();
    }
    return {static_cast<const char*>(id.const_data_ptr()), id.nbytes()};
  }

  DeviceEventPtr transfer(std::span<const Nccl::Transfer> sends,
                          std::span<const Nccl::Transfer> receives) {
    if (sends.empty() && receives.empty()) return nullptr;
    return last_transfer_ = communicators_.launch(
               GroupKind::Pipeline, [&](Nccl& nccl, Nccl::Communicator handle, Stream& stream) {
                 nccl.send_receive(handle, sends, receives, stream);
               });
  }

  Nccl& nccl_;
  NcclOptions options_;
  int stage_;
  std::map<GroupKind, GroupSpec> groups_;
  DeviceEventPtr last_transfer_;
  NcclCommunicators communicators_;
};

}  // namespace

std::unique_ptr<CommBackend> make_nccl_backend(const WorkerContext& context, Stream& stream,
                                               Nccl& nccl, const Layout& layout, int worker,
                                               NcclOptions options) {
  return std::make_unique<NcclBackend>(context, stream, nccl, layout, worker, options);
}

}  // namespace actorpp
