// NCCL's sends, receives and collectives. In a collective each rank sends straight to every other,
// and reductions go in the order of the ranks.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <type_traits>

#include "tests/emulator/nccl_communicator.hpp"

namespace emulator {
namespace {

constexpr int every_rank = -1;

template <class Use>
auto with_type(ncclDataType_t type, const Use& use) {
  // NOLINTBEGIN(bugprone-branch-clone): the branches differ in their types
  switch (type) {
    case ncclInt8:
      return use(int8_t{});
    case ncclInt32:
      return use(int32_t{});
    case ncclUint32:
      return use(uint32_t{});
    case ncclInt64:
      return use(int64_t{});
    case ncclUint64:
      return use(uint64_t{});
    case ncclFloat16:
      return use(__half{});
    case ncclBfloat16:
      return use(__nv_bfloat16{});
    case ncclFloat32:
      return use(float{});
    case ncclFloat64:
      return use(double{});
    default:
      return use(uint8_t{});  // or fp8, which is only moved
  }
  // NOLINTEND(bugprone-branch-clone)
}

/// As in a ring, every partial result is rounded to the type.
template <class T>
void reduce_into(T* out, const T* terms, size_t elements, int ranks, ncclRedOp_t how) {
  using Wide = std::conditional_t<std::is_class_v<T>, float, T>;
  for (size_t index = 0; index < elements; ++index) {
    auto total = static_cast<Wide>(terms[index]);
    for (int rank = 1; rank < ranks; ++rank) {
      const auto term = static_cast<Wide>(terms[rank * elements + index]);
      total = static_cast<Wide>(static_cast<T>(how == ncclMax    ? std::max(total, term)
                                               : how == ncclMin  ? std::min(total, term)
                                               : how == ncclProd ? total * term
                                                                 : total + term));
    }
    out[index] = static_cast<T>(how == ncclAvg ? total / ranks : total);
  }
}

/// Builds an operation on buffers that are made of parts of `elements` each.
class Call {
 public:
  Call(const std::string& name, ncclComm::Use use, size_t elements, ncclDataType_t type,
       ncclComm_t communicator, cudaStream_t stream)
      : use_(use),
        elements_(elements),
        type_(type),
        bytes_(elements * with_type(type, [](auto x) { return sizeof x; })),
        operation_{communicator, resolve(stream), "NCCL's " + name} {
    count_nccl(name);
    operation_.signature = (use == ncclComm::Collective ? name : "a transfer") + " of " +
                           std::to_string(elements) + " elements of type " + std::to_string(type);
  }

  /// With `by_rank`, each peer has its own part of the buffer.
  void send(const void* buffer, int to, bool by_rank = false) { add(true, buffer, to, by_rank); }
  void receive(void* buffer, int from, bool by_rank = false) { add(false, buffer, from, by_rank); }

  /// Receives a term from every rank.
  void reduce(void* buffer, ncclRedOp_t how) {
    if (type_ > ncclBfloat16 || how > ncclAvg) fail("this reduction is not emulated");
    const int ranks = operation_.communicator->ranks;
    const auto terms = std::make_shared<std::string>(computes_values() ? ranks * bytes_ : 0, '\0');
    add_transfers(false, terms->data(), every_rank, computes_values());
    operation_.accesses.push_back({buffer, bytes_, true});
    operation_.finish = [terms, buffer, how, ranks, type = type_, elements = elements_] {
      with_type(type, [&]<class T>(T) {
        reduce_into(reinterpret_cast<T*>(backing(buffer)),
                    reinterpret_cast<const T*>(terms->data()), elements, ranks, how);
      });
    };
  }

  void agree_on(const char* name, int value) {
    operation_.signature += std::string(", ") + name + " " + std::to_string(value);
  }
  ncclResult_t submit() { return emulator::submit(std::move(operation_)); }

 private:
  void add(bool sends, const void* buffer, int peer, bool by_rank) {
    add_transfers(sends, backing(buffer), peer, by_rank);
    operation_.accesses.push_back(
        {buffer, bytes_ * (by_rank ? operation_.communicator->ranks : 1), !sends});
  }

  void add_transfers(bool sends, char* bytes, int peer, bool by_rank) {
    ncclComm& communicator = *operation_.communicator;
    for (int rank = 0; rank < communicator.ranks; ++rank) {
      if (peer != every_rank && peer != rank) continue;
      auto& channels = sends ? communicator.peers[rank].to : communicator.peers[rank].from;
      operation_.transfers.push_back(
          {&channels[use_], sends, bytes + (by_rank ? rank * bytes_ : 0), bytes_});
    }
  }

  ncclComm::Use use_;
  size_t elements_;
  ncclDataType_t type_;
  size_t bytes_;
  Operation operation_;
};

ncclResult_t check(ncclComm_t communicator, int peer = 0) {
  if (const ncclResult_t state = check_ready(communicator)) return state;
  if (peer >= 0 && peer < communicator->ranks) return ncclSuccess;
  return refuse(ncclInvalidArgument, "the peer or the root is out of range");
}

}  // namespace
}  // namespace emulator

using namespace emulator;

extern "C" {

ncclResult_t ncclSend(const void* in, size_t elements, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  if (const ncclResult_t state = check(communicator, peer)) return state;
  Call call("send", ncclComm::PointToPoint, elements, type, communicator, stream);
  call.send(in, peer);
  return call.submit();
}

ncclResult_t ncclRecv(void* out, size_t elements, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  if (const ncclResult_t state = check(communicator, peer)) return state;
  Call call("recv", ncclComm::PointToPoint, elements, type, communicator, stream);
  call.receive(out, peer);
  return call.submit();
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t elements, ncclDataType_t type,
                           ncclRedOp_t how, ncclComm_t communicator, cudaStream_t stream) {
  if (const ncclResult_t state = check(communicator)) return state;
  Call call("all_reduce", ncclComm::Collective, elements, type, communicator, stream);
  call.agree_on("reduction", how);
  call.send(in, every_rank);
  call.reduce(out, how);
  return call.submit();
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t elements, ncclDataType_t type,
                               ncclRedOp_t how, ncclComm_t communicator, cudaStream_t stream) {
  if (const ncclResult_t state = check(communicator)) return state;
  Call call("reduce_scatter", ncclComm::Collective, elements, type, communicator, stream);
  call.agree_on("reduction", how);
  call.send(in, every_rank, /*by_rank=*/true);
  call.reduce(out, how);
  return call.submit();
}

ncclResult_t ncclReduce(const void* in, void* out, size_t elements, ncclDataType_t type,
                        ncclRedOp_t how, int root, ncclComm_t communicator, cudaStream_t stream) {
  if (const ncclResult_t state = check(communicator, root)) return state;
  Call call("reduce", ncclComm::Collective, elements, type, communicator, stream);
  call.agree_on("reduction", how);
  call.agree_on("root", root);
  call.send(in, root);
  if (communicator->rank == root) call.reduce(out, how);
  return call.submit();
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t elements, ncclDataType_t type,
                           ncclComm_t communicator, cudaStream_t stream) {
  if (const ncclResult_t state = check(communicator)) return state;
  Call call("all_gather", ncclComm::Collective, elements, type, communicator, stream);
  call.send(in, every_rank);
  call.receive(out, every_rank, /*by_rank=*/true);
  return call.submit();
}

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
ncclResult_t ncclAlltoAll(const void* in, void* out, size_t elements, ncclDataType_t type,
                          ncclComm_t communicator, cudaStream_t stream) {
  if (const ncclResult_t state = check(communicator)) return state;
  Call call("all_to_all", ncclComm::Collective, elements, type, communicator, stream);
  call.send(in, every_rank, /*by_rank=*/true);
  call.receive(out, every_rank, /*by_rank=*/true);
  return call.submit();
}
#endif

ncclResult_t ncclBroadcast(const void* in, void* out, size_t elements, ncclDataType_t type,
                           int root, ncclComm_t communicator, cudaStream_t stream) {
  if (const ncclResult_t state = check(communicator, root)) return state;
  Call call("broadcast", ncclComm::Collective, elements, type, communicator, stream);
  call.agree_on("root", root);
  if (communicator->rank == root) call.send(in, every_rank);
  call.receive(out, root);
  return call.submit();
}

ncclResult_t ncclBcast(void* buffer, size_t elements, ncclDataType_t type, int root,
                       ncclComm_t communicator, cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, elements, type, root, communicator, stream);
}

}  // extern "C"
