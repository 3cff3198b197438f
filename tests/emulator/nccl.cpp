// NCCL's calls that make, group and end things. "Fault Tolerance" and "Nonblocking Group Operation"
// in NCCL's user guide give the rules for non-blocking communicators.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>
#include <utility>

#include "tests/emulator/nccl_communicator.hpp"

namespace emulator {
namespace {

constexpr int pause_us = 200;

struct Group {
  int depth = 0;
  std::vector<ncclComm_t> joining;
  std::vector<std::vector<Operation>> kernels;  // one for each communicator
};
thread_local Group group;

std::atomic<const char*> last_error = "";

/// Runs `job` on another thread. It starts late, so that a caller who does not wait is found out.
void begin(ncclComm_t communicator, std::function<ncclResult_t()> job) {
  communicator->state = ncclInProgress;
  std::thread([communicator, job = std::move(job)] {
    usleep(pause_us);
    communicator->state = job();
  }).detach();
}

ncclResult_t outcome(const std::vector<ncclComm_t>& communicators) {
  ncclResult_t result = ncclSuccess;
  for (ncclComm_t each : communicators) {
    while (each->blocking && each->state == ncclInProgress) usleep(pause_us);
    if (result == ncclSuccess) result = each->blocking ? each->state.load() : ncclInProgress;
  }
  return result;
}

ncclResult_t end_group() {
  Group ended = std::exchange(group, {});
  std::vector<ncclComm_t> communicators = ended.joining;
  for (std::vector<Operation>& kernel : ended.kernels) {
    ncclComm_t communicator = communicators.emplace_back(kernel.front().communicator);
    begin(communicator,
          [communicator, kernel = std::move(kernel)] { return communicator->launch(kernel); });
  }
  return outcome(communicators);
}

ncclResult_t await_kernels(ncclComm_t communicator) {
  while (communicator->kernels > 0) usleep(pause_us);
  return ncclSuccess;
}

void expect_alive(ncclComm_t communicator) {
  if (communicator->ended) fail("an NCCL call on a communicator that was aborted or destroyed");
}

}  // namespace

ncclResult_t refuse(ncclResult_t result, const std::string& text) {
  last_error = (new std::string(text))->c_str();  // callers may keep the pointer
  return result;
}

// As ncclCommEnsureReady in NCCL's init.cc.
ncclResult_t check_ready(ncclComm_t communicator) {
  if (communicator == nullptr) return refuse(ncclInvalidArgument, "the communicator is null");
  ncclResult_t state = ncclSuccess;
  ncclCommGetAsyncError(communicator, &state);
  if (state != ncclInProgress) return state;
  return refuse(ncclInvalidArgument, "the communicator's last call is still in progress");
}

ncclResult_t submit(Operation operation) {
  ncclComm_t communicator = operation.communicator;
  const auto is_foreign = [&](const Access& access) {
    return access.bytes > 0 && device_holding(access.address) != communicator->device;
  };
  if (device_of(operation.stream) != communicator->device ||
      std::ranges::any_of(operation.accesses, is_foreign)) {
    fail(operation.name + " got memory or a stream that is not of its communicator's GPU");
  }
  auto kernel = std::ranges::find(group.kernels, communicator, [](const auto& operations) {
    return operations.front().communicator;
  });
  if (kernel == group.kernels.end()) kernel = group.kernels.emplace(kernel);
  if (!kernel->empty() && kernel->front().stream != operation.stream) {
    fail("a group with several streams for one communicator is not emulated");
  }
  kernel->push_back(std::move(operation));
  return group.depth > 0 ? ncclSuccess : end_group();
}

}  // namespace emulator

using namespace emulator;

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = static_cast<int>(setting("NCCL_VERSION", NCCL_VERSION_CODE));
  return ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t /*communicator*/) { return last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "emulated-nccl-%d-%u", getpid(),
                std::random_device()());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (rank < 0 || rank >= ranks) return refuse(ncclInvalidArgument, "the rank is out of range");
  // NCCL_COMM_BLOCKING overrides the config.
  const char* forced = std::getenv("NCCL_COMM_BLOCKING");
  const bool blocking =
      forced != nullptr ? *forced != '0' : config == nullptr || config->blocking != 0;
  ncclComm_t communicator = *made =
      new ncclComm{rank, ranks, current_device(), blocking, std::vector<ncclComm::Peer>(ranks)};
  begin(communicator, [communicator, id] { return communicator->join(id.internal); });
  group.joining.push_back(communicator);
  return group.depth > 0 ? ncclSuccess : end_group();
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int ranks, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(made, ranks, id, rank, nullptr);
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return refuse(ncclInvalidUsage, "ncclGroupEnd without ncclGroupStart");
  return --group.depth > 0 ? ncclSuccess : end_group();
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
  expect_alive(communicator);
  const ncclResult_t of_kernel = communicator->kernel_error;
  *state = of_kernel != ncclSuccess ? of_kernel : communicator->state.load();
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t communicator, int* ranks) {
  *ranks = communicator->ranks;
  return check_ready(communicator);
}

ncclResult_t ncclCommUserRank(ncclComm_t communicator, int* rank) {
  *rank = communicator->rank;
  return check_ready(communicator);
}

ncclResult_t ncclCommFinalize(ncclComm_t communicator) {
  if (const ncclResult_t state = check_ready(communicator)) return state;
  begin(communicator, [communicator] { return await_kernels(communicator); });
  return outcome({communicator});
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  if (const ncclResult_t state = check_ready(communicator)) return state;
  await_kernels(communicator);
  communicator->shut_down();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  expect_alive(communicator);
  if (communicator->blocking && communicator->state == ncclInProgress) {
    fail("ncclCommAbort during a call on a blocking communicator");
  }
  communicator->shut_down();
  return await_kernels(communicator);
}

}  // extern "C"

NOT_EMULATED(ncclCommInitAll)
NOT_EMULATED(ncclCommInitRankScalable)
NOT_EMULATED(ncclCommRegister)
NOT_EMULATED(ncclCommShrink)
NOT_EMULATED(ncclCommSplit)
NOT_EMULATED(ncclCommWindowRegister)
NOT_EMULATED(ncclRedOpCreatePreMulSum)
