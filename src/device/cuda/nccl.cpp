#include <nccl.h>

#include <cstdlib>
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
  if (result == ncclSuccess || result == ncclInProgress) return;
  throw std::runtime_error(call + (": " + text_of(result)));
}

ncclComm_t handle(Nccl::Communicator communicator) { return static_cast<ncclComm_t>(communicator); }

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

  Communicator open(const std::string& id, End end) override {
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
          ncclCommInitRankConfig(&communicator, 2, unique, end == End::Sender ? sender : receiver,
                                 &config));
    return communicator;
  }

  void transfer(Communicator communicator, End end, std::span<const at::Tensor> tensors,
                Stream& stream) override {
    check("ncclGroupStart", ncclGroupStart());
    ncclResult_t result = ncclSuccess;
    for (const at::Tensor& tensor : tensors) {
      if (tensor.nbytes() == 0 || result != ncclSuccess) continue;
      result = end == End::Sender ? ncclSend(tensor.const_data_ptr(), tensor.nbytes(), ncclUint8,
                                             receiver, handle(communicator), handle_of(stream))
                                  : ncclRecv(tensor.data_ptr(), tensor.nbytes(), ncclUint8, sender,
                                             handle(communicator), handle_of(stream));
    }
    const ncclResult_t launched = ncclGroupEnd();
    check(end == End::Sender ? "ncclSend" : "ncclRecv", result);
    check("ncclGroupEnd", launched);
  }

  bool ready(Communicator communicator) override {
    ncclResult_t state = ncclSuccess;
    check("ncclCommGetAsyncError", ncclCommGetAsyncError(handle(communicator), &state));
    if (state != ncclSuccess && state != ncclInProgress) throw std::runtime_error(text_of(state));
    return state == ncclSuccess;
  }

  void finalize(Communicator communicator) override {
    check("ncclCommFinalize", ncclCommFinalize(handle(communicator)));
  }
  void destroy(Communicator communicator) override {
    check("ncclCommDestroy", ncclCommDestroy(handle(communicator)));
  }
  void abort(Communicator communicator) override { ncclCommAbort(handle(communicator)); }
};

}  // namespace

std::unique_ptr<Nccl> make_nccl() { return std::make_unique<RealNccl>(); }

}  // namespace actorpp::cuda
