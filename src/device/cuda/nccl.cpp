#include <nccl.h>

#include <stdexcept>

#include "device/cuda/gpu.hpp"

namespace actorpp::cuda {
namespace {

constexpr int sender = 0;
constexpr int receiver = 1;

std::string text_of(ncclResult_t result) {
  return std::string(ncclGetErrorString(result)) + ". " + ncclGetLastError(nullptr);
}

void check(const char* call, ncclResult_t result) {
  if (result != ncclSuccess) throw std::runtime_error(call + (": " + text_of(result)));
}

ncclComm_t handle(Nccl::Communicator communicator) { return static_cast<ncclComm_t>(communicator); }

class RealNccl final : public Nccl {
 public:
  std::string unique_id() override {
    ncclUniqueId id{};
    check("ncclGetUniqueId", ncclGetUniqueId(&id));
    return {id.internal, sizeof id.internal};
  }

  Communicator open(const std::string& id, End end) override {
    ncclUniqueId unique{};
    id.copy(unique.internal, sizeof unique.internal);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    ncclComm_t communicator = nullptr;
    check("ncclCommInitRankConfig",
          ncclCommInitRankConfig(&communicator, 2, unique, end == End::Sender ? sender : receiver,
                                 &config));
    return communicator;
  }

  void send(Communicator communicator, const void* data, size_t bytes, Stream& stream) override {
    check("ncclSend",
          ncclSend(data, bytes, ncclUint8, receiver, handle(communicator), handle_of(stream)));
  }
  void receive(Communicator communicator, void* data, size_t bytes, Stream& stream) override {
    check("ncclRecv",
          ncclRecv(data, bytes, ncclUint8, sender, handle(communicator), handle_of(stream)));
  }

  std::optional<std::string> error(Communicator communicator) override {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t result = ncclCommGetAsyncError(handle(communicator), &state);
    if (result != ncclSuccess) return text_of(result);
    if (state == ncclSuccess || state == ncclInProgress) return std::nullopt;
    return text_of(state);
  }
  void abort(Communicator communicator) override { ncclCommAbort(handle(communicator)); }
  void close(Communicator communicator) override {
    check("ncclCommDestroy", ncclCommDestroy(handle(communicator)));
  }
};

}  // namespace

std::unique_ptr<Nccl> make_nccl() { return std::make_unique<RealNccl>(); }

}  // namespace actorpp::cuda
