#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <utility>
#include <vector>

#include "base/range.hpp"
#include "device/device.hpp"
#include "device/operator_scope.hpp"
#include "protocol/collective.hpp"

namespace actorpp {

using TensorCall = protocol::CollectiveCall<at::Tensor>;
using protocol::CollectiveKind;
using protocol::ReduceOp;
using protocol::split_rows;

inline at::Tensor rows_of(const at::Tensor& tensor, Range rows) {
  return tensor.narrow(0, rows.first, rows.count);
}

/// An operation that is under way. On a GPU it is the stream that waits for it, not the thread.
class Work {
 public:
  Work() = default;
  explicit Work(std::function<std::vector<at::Tensor>()> finish) : finish_(std::move(finish)) {}

  explicit operator bool() const { return finish_ != nullptr; }
  /// Call one of these, once. A collective in place has no result.
  std::vector<at::Tensor> wait_all() {
    const OperatorScope scope("collective", 0);
    return std::exchange(finish_, nullptr)();
  }
  at::Tensor wait() { return wait_all().at(0); }

 private:
  std::function<std::vector<at::Tensor>()> finish_;
};

/// Some workers that communicate, as in torch.distributed. All members start the same operations in
/// the same order, and wait for them in the same order. Within a process a member may get the very
/// tensor that was sent, so nobody writes to an input, or to what `all_to_all` returns.
class ProcessGroup {
 public:
  using Outgoing = std::pair<int, at::Tensor>;
  using Incoming = std::pair<int, std::vector<int64_t>>;  // a member, and the tensor's sizes

  ProcessGroup(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~ProcessGroup() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// `shards` are each member's rows. A result is the caller's own, and a sum includes `addend`.
  Work all_reduce(const at::Tensor& input, const at::Tensor& addend = {});
  Work reduce_scatter(const at::Tensor& input, ComputedList<Range> shards,
                      const at::Tensor& addend = {});
  Work all_gather(const at::Tensor& input, ComputedList<Range> shards);

  /// Transfers between two members match in their order, and a member may name itself. All tensors
  /// have the type and device of `options`.
  Work all_to_all(std::vector<Outgoing> sends, const std::vector<Incoming>& receives,
                  const at::TensorOptions& options);
  /// What comes is shaped like `input`, but for its `rows`.
  Work send_receive(const at::Tensor& input, int to, int from, int64_t rows);

  /// Any collective. Unless a backend has its own, it is an OrderedCollective over `exchange`.
  /// In place it may be given a `ready`, for an input that another stream writes.
  virtual Work start(TensorCall call, const DeviceEventPtr& ready);

 protected:
  /// `all_to_all` with the other members.
  virtual Work exchange(std::vector<Outgoing> sends, std::vector<Incoming> receives,
                        const at::TensorOptions& options) = 0;

 private:
  int rank_;
  int size_;
};

/// The arithmetic of an OrderedCollective, in the current stream.
struct TensorOps {
  using Tensor = at::Tensor;
  static Tensor rows(const Tensor& tensor, Range rows) { return rows_of(tensor, rows); }
  /// bf16 and fp16 are summed in fp32.
  static Tensor sum(const std::vector<Tensor>& addends);
  static void accumulate(const Tensor& into, const Tensor& other, ReduceOp op);
  static Tensor concatenate(const std::vector<Tensor>& parts);
  static void copy(const Tensor& to, const Tensor& from) { to.copy_(from); }
};

/// A collective as NCCL and MPI take it: contiguous, by elements, and without an addend.
struct NativeCall {
  /// Allocates the output, and puts an all-gather's own rows in it.
  NativeCall(TensorCall collective, int rank);
  /// Once the library has written the output.
  std::vector<at::Tensor> finish() const;

  TensorCall call;
  at::Tensor output;
  ComputedList<Range> element_shards;
};

}  // namespace actorpp
