#include "zero/distributed_muon.hpp"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "optim/muon.hpp"
#include "store/shards.hpp"

namespace actorpp {
namespace {

/// A parameter, or one expert's matrix of a stack.
struct MuonMatrix {
  BucketState* state = nullptr;
  int bucket = 0;
  int parameter = 0;
  int64_t expert = 0;

  /// As a matrix of its own, in the part of the model that a tensor worker has.
  ParameterSpec in(const BucketSpec& spec) const {
    const ParameterSpec& stored = spec.parameters[parameter];
    const int stacked = static_cast<int>(stored.shape.size()) - 2;
    ParameterSpec matrix{.shape = {stored.shape.begin() + stacked, stored.shape.end()}};
    matrix.offset = stored.offset + expert * matrix.elements();
    if (!stored.shard) return matrix;
    matrix.shard = Shard{{stored.whole_shape().begin() + stacked, stored.whole_shape().end()}};
    for (const auto& [dimension, runs] : stored.shard->runs) {
      if (dimension >= stacked) matrix.shard->runs[dimension - stacked] = runs;
    }
    return matrix;
  }

  /// The elements of the bucket that a member of the data-parallel group updates of it.
  Range held_by(int member) const {
    const ParameterSpec own = in(state->spec());
    const Range all{own.offset, own.elements()};
    return state->layout().zero == 0 ? all : overlap(all, state->layout().shard(0, member));
  }
};

/// Transfers within a group, which may be null. Empty tensors are not sent.
class Transfers {
 public:
  Transfers(ProcessGroup* group, at::TensorOptions options) : group_(group), options_(options) {}

  void send(int to, const at::Tensor& values) {
    if (values.numel() > 0) sends_.emplace_back(to, values);
  }
  void receive(int from, int64_t elements) {
    if (elements > 0) receives_.push_back({from, {elements}});
  }

  /// What has arrived, in the order of the calls to `receive`.
  std::vector<at::Tensor> run() {
    if (group_ != nullptr)
      return group_->all_to_all(std::move(sends_), receives_, options_).wait_all();
    std::vector<at::Tensor> own(sends_.size());
    std::ranges::transform(sends_, own.begin(), &ProcessGroup::Outgoing::second);
    return own;
  }

 private:
  ProcessGroup* group_;
  at::TensorOptions options_;
  std::vector<ProcessGroup::Outgoing> sends_;
  std::vector<ProcessGroup::Incoming> receives_;
};

/// At most one matrix for each worker of the two groups. Matrix i goes to data-parallel member
/// i % replicas, and within that one's tensor group to member i / replicas.
class MuonRound {
 public:
  MuonRound(const DistributedMuon& muon, ProcessGroup* replicas,
            std::span<const MuonMatrix> matrices)
      : muon_(muon),
        group_(replicas),
        replicas_(replicas != nullptr ? replicas->size() : 1),
        replica_(replicas != nullptr ? replicas->rank() : 0),
        matrices_(matrices),
        options_(at::TensorOptions(at::kBFloat16).device(matrices.front().state->device())) {}

  void run() const {
    const std::vector<at::Tensor> shards = gather_from_replicas();
    return_to_replicas(shards.empty() ? shards : orthogonalize_in_tensor_group(shards));
  }

 private:
  int owner_of(size_t index) const { return static_cast<int>(index % replicas_); }
  const MuonMatrix& owned(size_t index) const { return matrices_[index * replicas_ + replica_]; }
  size_t owned_count() const { return (matrices_.size() + replicas_ - 1 - replica_) / replicas_; }
  at::Tensor own_gradient(const MuonMatrix& matrix) const {
    return matrix.state->own_gradient(matrix.held_by(replica_));
  }

  /// This tensor worker's shard of each matrix that its replica owns.
  std::vector<at::Tensor> gather_from_replicas() const {
    const bool sharded = matrices_.front().state->layout().zero > 0;
    Transfers transfers(sharded ? group_ : nullptr, options_);
    for (size_t index = 0; index < matrices_.size(); ++index) {
      const int owner = owner_of(index);
      if (sharded || owner == replica_)
        transfers.send(owner, own_gradient(matrices_[index]).to(options_));
      for (int from = 0; sharded && owner == replica_ && from < replicas_; ++from) {
        transfers.receive(from, matrices_[index].held_by(from).count);
      }
    }
    const std::vector<at::Tensor> arrived = transfers.run();
    if (arrived.empty()) return {};
    std::vector<int64_t> sizes(owned_count());
    for (size_t index = 0; index < sizes.size(); ++index) {
      sizes[index] = owned(index).in(owned(index).state->spec()).elements();
    }
    return at::cat(arrived).split_with_sizes(sizes);
  }

  std::vector<at::Tensor> orthogonalize_in_tensor_group(
      const std::vector<at::Tensor>& shards) const {
    const Layout& layout = muon_.placement.layout();
    const auto rank = static_cast<size_t>(layout.index(muon_.worker, Axis::Tensor));
    std::vector<ParameterSpec> parts;  // of this worker's matrix, by tensor worker
    for (int member = 0; rank < shards.size() && member < layout.tensor; ++member) {
      const int peer = layout.mesh().peer(muon_.worker, Axis::Tensor, member);
      parts.push_back(owned(rank).in(muon_.placement.part_of(peer).buckets[owned(rank).bucket]));
    }
    Transfers there(muon_.tensor_group, options_);
    Transfers back(muon_.tensor_group, options_);
    for (int member = 0; member < std::ssize(shards); ++member) {
      there.send(member, shards[member]);
      back.receive(member, shards[member].numel());
    }
    for (int member = 0; member < std::ssize(parts); ++member)
      there.receive(member, parts[member].elements());
    const std::vector<at::Tensor> arrived = there.run();
    if (parts.empty()) return back.run();

    at::Tensor whole = arrived.front().new_empty(parts.front().whole_shape());
    for (size_t member = 0; member < parts.size(); ++member) {
      scatter_into_whole({&parts[member], gradient_slot, 0, arrived[member]}, whole.view({-1}));
    }
    whole = orthogonalize(whole);
    for (int member = 0; member < std::ssize(parts); ++member) {
      const at::Tensor shard = whole.new_empty({parts[member].elements()});
      gather_from_whole({&parts[member], gradient_slot, 0, shard}, whole.view({-1}));
      back.send(member, shard);
    }
    return back.run();
  }

  void return_to_replicas(const std::vector<at::Tensor>& shards) const {
    Transfers transfers(group_, options_);
    for (size_t index = 0; index < shards.size(); ++index) {
      const int64_t offset = owned(index).in(owned(index).state->spec()).offset;
      for (int to = 0; to < replicas_; ++to) {
        const Range held = owned(index).held_by(to);
        if (held.count > 0)
          transfers.send(to, rows_of(shards[index], {held.first - offset, held.count}));
      }
    }
    for (size_t index = 0; index < matrices_.size(); ++index) {
      transfers.receive(owner_of(index), matrices_[index].held_by(replica_).count);
    }
    const std::vector<at::Tensor> arrived = transfers.run();
    for (auto next = arrived.begin(); const MuonMatrix& matrix : matrices_) {
      if (matrix.held_by(replica_).count > 0) own_gradient(matrix).copy_(*next++);
    }
  }

  const DistributedMuon& muon_;
  ProcessGroup* group_;
  int replicas_;
  int replica_;
  std::span<const MuonMatrix> matrices_;
  at::TensorOptions options_;
};

}  // namespace

void DistributedMuon::operator()(Buckets& buckets, const protocol::Update& update) const {
  if (update.skip) return;
  std::array<std::vector<MuonMatrix>, 2> by_group;  // the experts' may have a group of their own
  for (auto& [index, state] : buckets) {
    if (!state.is_orthogonalized()) continue;
    state.apply_muon_momentum(update.gradient_scale, momentum);
    const BucketSpec& spec = state.spec();
    for (int parameter = 0; parameter < std::ssize(spec.parameters); ++parameter) {
      const std::vector<int64_t>& shape = spec.parameters[parameter].shape;
      for (int64_t expert = 0; expert < (shape.size() == 3 ? shape.front() : 1); ++expert) {
        by_group[spec.of_experts ? 1 : 0].push_back({&state, index, parameter, expert});
      }
    }
  }
  for (std::vector<MuonMatrix>& matrices : by_group) {
    if (matrices.empty()) continue;
    // A round takes as long as its largest matrix.
    std::ranges::stable_sort(matrices, {}, [](const MuonMatrix& matrix) {
      const auto& whole = matrix.state->spec().parameters[matrix.parameter].whole_shape();
      return whole.back() * whole[whole.size() - 2];
    });
    ProcessGroup* replicas = data_parallel.of(matrices.front().state->spec()).exact.get();
    const int workers = (replicas != nullptr ? replicas->size() : 1) * placement.layout().tensor;
    for (std::span<const MuonMatrix> left = matrices; !left.empty();) {
      const auto round = left.first(std::min<size_t>(workers, left.size()));
      MuonRound(*this, replicas, round).run();
      left = left.subspan(round.size());
    }
  }
}

}  // namespace actorpp
