#include "comm/backend.hpp"

#include <utility>

#include "protocol/group_machine.hpp"

namespace actorpp {
namespace {

using protocol::Awaited;
using protocol::CollectiveTag;
using protocol::Payload;
using protocol::Role;

// A large reduce-scatter of ZeRO 2 or 3 goes in parts, so that few arriving shards are held at
// once.
constexpr size_t least_split_bytes = size_t{1} << 20;
constexpr int most_scatter_parts = 4;

/// Runs on the replica group's thread, and on a GPU in that actor's stream.
class TensorCollective final : public protocol::BackgroundCollective {
 public:
  TensorCollective(TensorCall call, int rank, DeviceEventPtr ready, Stream& stream)
      : ordered_(std::move(call), rank), ready_(std::move(ready)), stream_(stream) {}

  bool done() const override { return ordered_.done(); }
  const protocol::Round& round() const override { return ordered_.round(); }
  Payload outgoing(const protocol::Route& route) override {
    return to_payload(ordered_.outgoing(route), ready_);
  }

  void take(std::vector<Payload> arrived) override {
    stream_.enter();  // the pool may run each message on another thread
    stream_.await(ready_);
    stream_.adopt(ordered_.call().input);
    std::vector<at::Tensor> tensors;
    tensors.reserve(arrived.size());
    for (Payload& each : arrived)
      tensors.push_back(unload_tensor(std::exchange(each, {}), stream_));
    ordered_.take(std::move(tensors));
    ready_ = stream_.record_event();
  }

  Payload completion() override { return to_payload(Values(), ready_); }
  Payload acknowledgement() override { return ready_ ? completion() : nullptr; }
  void await_reader(const Payload& acknowledgement) override {
    stream_.enter();
    stream_.await(tensors_of(acknowledgement).ready);
    ready_ = stream_.record_event();
  }

 private:
  protocol::OrderedCollective<TensorOps> ordered_;
  DeviceEventPtr ready_;
  Stream& stream_;
};

/// Activations go straight between the members' inboxes. Collectives in place go to the replica
/// group actors, which run them while the stages compute.
class MessageGroup : public ProcessGroup {
 public:
  MessageGroup(const GroupSpec& spec, const WorkerContext& context, Stream& stream)
      : ProcessGroup(spec.rank, spec.size()),
        id_(spec.id),
        workers_(spec.workers),
        context_(context),
        stream_(stream) {}

  Work start(TensorCall call, const DeviceEventPtr& ready) override {
    if (!call.in_place) return ProcessGroup::start(std::move(call), ready);
    if (!call.addend) {
      const bool frees_input = protocol::awaits_readers(call.kind, context_.barrier);
      return start_in_background(std::move(call), ready, frees_input);
    }
    // A larger group relays runs of adjacent shards, which parts of shards are not.
    const bool whole =
        call.input.nbytes() < least_split_bytes || size() > protocol::most_direct_members;
    const int scatter_parts = whole ? 1 : most_scatter_parts;
    std::vector<Work> parts;
    for (int part = 0; part < scatter_parts; ++part) {
      TensorCall of_part = call;
      of_part.shards = call.shards.transformed([=](Range shard) {
        const Range run = split_range(shard.count, part, scatter_parts);
        return Range{shard.first + run.first, run.count};
      });
      of_part.addend =
          rows_of(*call.addend, split_range(call.addend->size(0), part, scatter_parts));
      parts.push_back(start_in_background(std::move(of_part), ready, part + 1 == scatter_parts));
    }
    return Work([parts = std::move(parts)]() mutable {
      for (Work& part : parts) part.wait_all();
      return std::vector<at::Tensor>();
    });
  }

 protected:
  Work start_in_background(TensorCall call, const DeviceEventPtr& ready, bool frees_input) {
    const CollectiveTag tag = next_tag();
    const CollectiveKind kind = call.kind;
    const auto collective = std::make_shared<TensorCollective>(
        std::move(call), rank(), ready ? ready : stream_.record_event(), *context_.group_stream);
    collective->workers = workers_;
    context_.post({{Role::Group, worker()},
                   protocol::StartCollective{tag, kind, frees_input},
                   std::shared_ptr<protocol::BackgroundCollective>(collective)});
    return Work([this, tag] {
      const Payload completion = context_.inbox->take({tag, rank()}, /*attends=*/false);
      const DeviceEventPtr& end = tensors_of(completion).ready;
      // A GPU's allocator reuses ZeRO's buffers only once the other streams are done with them.
      if (is_data_parallel(tag.group.kind) && !reached(end)) end->wait();
      stream_.await(end);
      return std::vector<at::Tensor>();
    });
  }

  Work exchange(std::vector<Outgoing> sends, std::vector<Incoming> receives,
                const at::TensorOptions& /*options*/) override {
    const DeviceEventPtr ready = stream_.record_event();
    for (auto& [member, tensor] : sends) {
      context_.post({{Role::Inbox, workers_[member]},
                     Awaited{{id_, sent_[member]++, member}, rank()},
                     to_payload(std::move(tensor), ready)});
    }
    std::vector<Awaited> keys;
    keys.reserve(receives.size());
    for (const auto& [member, sizes] : receives) {
      keys.push_back({{id_, received_[member]++, rank()}, member});
    }
    return Work([this, keys = std::move(keys)] {
      std::vector<at::Tensor> tensors;
      tensors.reserve(keys.size());
      for (const Awaited& key : keys) {
        tensors.push_back(unload_tensor(context_.inbox->take(key), stream_));
      }
      return tensors;
    });
  }

  CollectiveTag next_tag() { return {id_, collectives_++, rank()}; }
  int worker() const { return workers_[rank()]; }
  Inbox& inbox() const { return *context_.inbox; }

 private:
  GroupId id_;
  ComputedList<int> workers_;  // by rank in the group
  const WorkerContext& context_;
  Stream& stream_;
  std::map<int, int64_t> sent_;  // by member
  std::map<int, int64_t> received_;
  int64_t collectives_ = 0;
};

class MpiGroup final : public MessageGroup {
 public:
  MpiGroup(const GroupSpec& spec, const WorkerContext& context, Stream& stream,
           MpiCollectives collectives)
      : MessageGroup(spec, context, stream), collectives_(std::move(collectives)) {}

  Work start(TensorCall call, const DeviceEventPtr& /*ready*/) override {
    const NativeCall native(std::move(call), rank());
    const Awaited end{next_tag(), rank()};
    collectives_(native, to_parcel({{Role::Inbox, worker()}, end}));
    return Work([this, native, end] {
      inbox().take(end);
      return native.finish();
    });
  }

 private:
  MpiCollectives collectives_;
};

}  // namespace

std::unique_ptr<ProcessGroup> CommBackend::make_group(const GroupSpec& spec) {
  const auto found = mpi_groups_.find({spec.workers[spec.rank], spec.id.kind});
  if (spec.id.bucket < 0 && found != mpi_groups_.end())
    return std::make_unique<MpiGroup>(spec, context_, stream_, found->second);
  return std::make_unique<MessageGroup>(spec, context_, stream_);
}

void CommBackend::send(int /*stage*/, protocol::Envelope envelope, Values values) {
  envelope.payload = to_payload(std::move(values), stream_.record_event());
  context_.post(std::move(envelope));
}

MpiGroups split_mpi_groups(Transport& transport, const Layout& layout, const Notify& notify) {
  MpiGroups groups;
  bool some_left = false;
  const int per_rank = layout.workers_per_rank();
  for (const GroupKind kind : {GroupKind::Tensor, GroupKind::DataParallel, GroupKind::Replicate,
                               GroupKind::ExpertDataParallel}) {
    const GroupSpec first = mesh_group(layout, 0, kind);
    if (first.size() == 1 || (kind == GroupKind::ExpertDataParallel && layout.expert == 1))
      continue;
    // Where this holds, a group's members also have the same place on each of their ranks.
    const bool apart = first.workers[1] % per_rank == 0;
    some_left |= !apart;
    for (int place = 0; apart && place < per_rank; ++place) {
      const int worker = transport.rank() * per_rank + place;
      groups[{worker, kind}] = transport.split(mesh_group(layout, worker, kind).workers.front());
    }
  }
  if (some_left) {
    notify(
        "parallel.collectives: MPI's collectives need a rank for each member of a group, so "
        "groups that have two on one rank sum in a fixed order");
  }
  return groups;
}

}  // namespace actorpp
