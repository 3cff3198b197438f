#include <nccl.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

#include "device/cuda/gpu.hpp"

namespace actorpp::cuda {
namespace {

std::string text_of(ncclResult_t result) {
  return std::string(ncclGetErrorString(result)) + ". " + ncclGetLastError(nullptr);
}

void check(const char* call, ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  throw std::runtime_error(call + (": " + text_of(result)));
}

ncclComm_t handle(Nccl::Communicator communicator) { return static_cast<ncclComm_t>(communicator); }

ncclDataType_t type_of(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kBFloat16) return ncclBfloat16;
  if (tensor.scalar_type() == at::kHalf) return ncclFloat16;
  if (tensor.scalar_type() == at::kByte) return ncclUint8;
  return tensor.scalar_type() == at::kDouble ? ncclFloat64 : ncclFloat32;
}

char* element_at(const at::Tensor& tensor, int64_t element) {
  return static_cast<char*>(tensor.data_ptr()) + element * tensor.element_size();
}

bool are_even(const ComputedList<Range>& shards) {
  return std::ranges::all_of(shards, [&](Range each) { return each.count == shards[0].count; });
}

/// Makes the calls of `calls` one kernel. The group is closed even if one of them fails.
template <class Calls>
void in_group(const Calls& calls) {
  check("ncclGroupStart", ncclGroupStart());
  try {
    calls();
  } catch (...) {
    ncclGroupEnd();
    throw;
  }
  check("ncclGroupEnd", ncclGroupEnd());
}

class RealNccl final : public Nccl {
 public:
  int version() override {
    int code = 0;
    check("ncclGetVersion", ncclGetVersion(&code));
    return code;
  }

  std::string unique_id() override {
    ncclUniqueId id{};
    check("ncclGetUniqueId", ncclGetUniqueId(&id));
    return {id.internal, sizeof id.internal};
  }

  Communicator open(const std::string& id, int rank, int size) override {
    // NCCL has read its nccl.conf into the environment by now, and that overrides the config.
    if (const char* forced = std::getenv("NCCL_COMM_BLOCKING");
        forced != nullptr && *forced != '0') {
      throw std::runtime_error("nccl.conf makes communicators blocking; set NCCL_COMM_BLOCKING=0");
    }
    ncclUniqueId unique{};
    id.copy(unique.internal, sizeof unique.internal);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t communicator = nullptr;
    check("ncclCommInitRankConfig",
          ncclCommInitRankConfig(&communicator, size, unique, rank, &config));
    return communicator;
  }

  void all_reduce(Communicator communicator, const at::Tensor& output, const at::Tensor& input,
                  bool maximum, Stream& stream) override {
    check("ncclAllReduce",
          ncclAllReduce(input.const_data_ptr(), output.data_ptr(), input.numel(), type_of(input),
                        maximum ? ncclMax : ncclSum, handle(communicator), handle_of(stream)));
  }

  // NCCL's reduce-scatter and all-gather take only even shards. Others go root by root.
  void reduce_scatter(Communicator communicator, const at::Tensor& output, const at::Tensor& input,
                      const ComputedList<Range>& shards, Stream& stream) override {
    if (are_even(shards)) {
      return check("ncclReduceScatter", ncclReduceScatter(input.const_data_ptr(), output.data_ptr(),
                                                          shards[0].count, type_of(input), ncclSum,
                                                          handle(communicator), handle_of(stream)));
    }
    in_group([&] {
      for (int root = 0; root < std::ssize(shards); ++root) {
        if (shards[root].count == 0) continue;
        check("ncclReduce", ncclReduce(element_at(input, shards[root].first), output.data_ptr(),
                                       shards[root].count, type_of(input), ncclSum, root,
                                       handle(communicator), handle_of(stream)));
      }
    });
  }

  void all_gather(Communicator communicator, const at::Tensor& whole,
                  const ComputedList<Range>& shards, int rank, Stream& stream) override {
    if (are_even(shards)) {
      return check("ncclAllGather",
                   ncclAllGather(element_at(whole, shards[rank].first), whole.data_ptr(),
                                 shards[0].count * whole.element_size(), ncclUint8,
                                 handle(communicator), handle_of(stream)));
    }
    in_group([&] {
      for (int root = 0; root < std::ssize(shards); ++root) {
        if (shards[root].count == 0) continue;
        char* const shard = element_at(whole, shards[root].first);
        check("ncclBroadcast",
              ncclBroadcast(shard, shard, shards[root].count * whole.element_size(), ncclUint8,
                            root, handle(communicator), handle_of(stream)));
      }
    });
  }

  void send_receive(Communicator communicator, std::span<const Transfer> sends,
                    std::span<const Transfer> receives, Stream& stream) override {
    in_group([&] {
      for (const auto& [peer, tensor] : sends) {
        check("ncclSend", ncclSend(tensor.const_data_ptr(), tensor.nbytes(), ncclUint8, peer,
                                   handle(communicator), handle_of(stream)));
      }
      for (const auto& [peer, tensor] : receives) {
        check("ncclRecv", ncclRecv(tensor.data_ptr(), tensor.nbytes(), ncclUint8, peer,
                                   handle(communicator), handle_of(stream)));
      }
    });
  }

  bool ready(Communicator communicator) override {
    ncclResult_t state = ncclSuccess;
    check("ncclCommGetAsyncError", ncclCommGetAsyncError(handle(communicator), &state));
    if (state != ncclSuccess && state != ncclInProgress) throw std::runtime_error(text_of(state));
    return state == ncclSuccess;
  }

  void abort(Communicator communicator) override { ncclCommAbort(handle(communicator)); }
};

}  // namespace

std::unique_ptr<Nccl> make_nccl() { return std::make_unique<RealNccl>(); }

}  // namespace actorpp::cuda
