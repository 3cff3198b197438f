// Device memory, pinned memory, and copies between them.
#include <cuda.h>
#include <sys/mman.h>

#include <array>
#include <cstring>
#include <map>
#include <mutex>

#include "tests/emulator/emulator.hpp"

namespace emulator {
namespace {

// Addresses go to the GPUs in slots, and none is used twice. Each of LibTorch's expandable segments
// reserves more than the device has.
constexpr size_t half = size_t{1} << 45;
constexpr size_t slot = size_t{1} << 32;
constexpr size_t page = 4096;
constexpr int64_t context_bytes = int64_t{512} << 20;  // an estimate
constexpr int poison = 0xff;                           // NaN, or -1

struct Memory {
  Memory() {
    void* all =
        mmap(nullptr, 2 * half, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (all == MAP_FAILED) fail("cannot reserve addresses for the GPUs; see ulimit -v");
    base = static_cast<char*>(all);
  }

  char* base = nullptr;  // of two halves: addresses that fault, and the bytes behind them
  std::array<std::atomic<int>, half / slot> device_of_slot{};

  std::recursive_mutex mutex;
  size_t next = 0;
  std::map<int, int64_t> used;  // by device
  std::map<const void*, size_t> blocks;
  std::map<const void*, size_t> pinned;
  int64_t pinned_bytes = 0;
};

// Never destroyed, since LibTorch's static destructors still call CUDA.
Memory& memory() {
  static Memory& one = *new Memory;
  return one;
}

void* new_addresses(size_t bytes) {
  const std::scoped_lock lock(memory().mutex);
  size_t& next = memory().next;
  if (memory().device_of_slot[next / slot] != current_device())
    next = (next + slot - 1) / slot * slot;
  if (bytes >= half - next - slot) fail("the GPUs' addresses are used up");
  char* const start = memory().base + next;
  for (size_t index = next / slot; index <= (next + bytes + page) / slot; ++index) {
    memory().device_of_slot[index] = current_device();
  }
  next += bytes + page;  // and a page that faults
  return start;
}

void map_bytes(const void* address, size_t bytes) {
  if (!computes_values()) return;
  if (mprotect(backing(address), bytes, PROT_READ | PROT_WRITE) != 0) {
    fail("the host lacks the memory for " + std::to_string(bytes) + " more bytes; try --no-values");
  }
  // LibTorch's allocations are poisoned one by one, which touches fewer pages.
  if (current_operator() == nullptr) std::memset(backing(address), poison, bytes);
}

void unmap_bytes(const void* address, size_t bytes) {
  madvise(backing(address), bytes, MADV_DONTNEED);
  mprotect(backing(address), bytes, PROT_NONE);
}

/// What cuMemCreate makes.
struct Physical {
  int device = 0;
  int64_t bytes = 0;
};

bool is_dry() { return current_operator() != nullptr && current_operator()->dry; }

void enqueue_copy(cudaStream_t stream, Work work) {
  if (!computes_values()) work.run = nullptr;
  enqueue(stream, std::move(work));
}

}  // namespace

// An H100 80GB has 79.1 GiB that CUDA can use.
size_t device_capacity() { return setting("MEMORY_MIB", 81000) << 20; }

int device_holding(const void* address) {
  const size_t offset = reinterpret_cast<size_t>(address) - reinterpret_cast<size_t>(memory().base);
  return offset < half ? memory().device_of_slot[offset / slot].load() : -1;
}

bool is_pinned(const void* address) {
  const std::scoped_lock lock(memory().mutex);
  auto block = memory().pinned.upper_bound(address);
  if (block == memory().pinned.begin()) return false;
  --block;
  return address < static_cast<const char*>(block->first) + block->second;
}

char* backing(const void* address) {
  return static_cast<char*>(const_cast<void*>(address)) + (on_device(address) ? half : 0);
}

bool reserve(int device, int64_t bytes) {
  const std::scoped_lock lock(memory().mutex);
  int64_t& used = memory().used[device];
  if (context_bytes + used + bytes > static_cast<int64_t>(device_capacity())) return false;
  count_peak("reserved_bytes", context_bytes + (used += bytes));
  return true;
}

}  // namespace emulator

using namespace emulator;

extern "C" {

cudaError_t cudaMalloc(void** address, size_t wanted) {
  if (const cudaError_t error = refuse_unsafe_call()) return error;
  const std::scoped_lock lock(memory().mutex);
  const size_t bytes = (wanted + page - 1) / page * page;
  if (wanted > device_capacity() || !reserve(current_device(), static_cast<int64_t>(bytes))) {
    return report(cudaErrorMemoryAllocation);
  }
  *address = new_addresses(bytes);
  memory().blocks[*address] = bytes;
  map_bytes(*address, bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  if (const cudaError_t error = refuse_unsafe_call()) return error;
  if (address == nullptr) return cudaSuccess;
  count("syncs");
  synchronize_all_devices();
  const std::scoped_lock lock(memory().mutex);
  const auto block = memory().blocks.extract(address);
  if (block.empty()) return report(cudaErrorInvalidValue);
  reserve(device_holding(address), -static_cast<int64_t>(block.mapped()));
  unmap_bytes(address, block.mapped());
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* unused, size_t* total) {
  const std::scoped_lock lock(memory().mutex);
  *total = device_capacity();
  *unused = *total - context_bytes - memory().used[current_device()];
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  if (const cudaError_t error = refuse_unsafe_call()) return error;
  *address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return report(cudaErrorMemoryAllocation);
  if (computes_values()) std::memset(*address, poison, bytes);
  const std::scoped_lock lock(memory().mutex);
  memory().pinned[*address] = bytes;
  count_peak("pinned_bytes", memory().pinned_bytes += static_cast<int64_t>(bytes));
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  if (const cudaError_t error = refuse_unsafe_call()) return error;
  if (address == nullptr) return cudaSuccess;
  synchronize_all_devices();
  const std::scoped_lock lock(memory().mutex);
  const auto block = memory().pinned.extract(address);
  if (block.empty()) return report(cudaErrorInvalidValue);
  memory().pinned_bytes -= static_cast<int64_t>(block.mapped());
  munmap(address, block.mapped());
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  *found = {};
  found->device = device_holding(address);
  found->type = on_device(address)   ? cudaMemoryTypeDevice
                : is_pinned(address) ? cudaMemoryTypeHost
                                     : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

// Pageable memory is read at the call, and written before the call returns. See "API
// synchronization behavior" in the CUDA Runtime API.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  if (is_dry()) {
    // NOLINTNEXTLINE(bugprone-std-exception-baseclass): no handler in LibTorch may catch it
    if (!on_device(to)) throw ReadsBack();
    note_launch(stream);
    return cudaSuccess;
  }
  const char* name = !on_device(from) ? "an upload" : !on_device(to) ? "a download" : "a copy";
  if (!on_device(from) && !is_pinned(from)) {
    const std::string staged(static_cast<const char*>(from), computes_values() ? bytes : 0);
    enqueue_copy(stream, {name, {{to, bytes, true}}, [=] { staged.copy(backing(to), bytes); }});
    return cudaSuccess;
  }
  enqueue_copy(stream, {name, {{to, bytes, true}, {from, bytes, false}}, [=] {
                          std::memmove(backing(to), backing(from), bytes);
                        }});
  return on_device(to) || is_pinned(to) ? cudaSuccess : cudaStreamSynchronize(stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int /*to_device*/, const void* from, int /*from_device*/,
                                size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  if (is_dry()) {
    note_launch(stream);
  } else if (bytes > 0) {
    enqueue_copy(
        stream, {"a memset", {{to, bytes, true}}, [=] { std::memset(backing(to), value, bytes); }});
  }
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr);
}

// ---- The driver's virtual memory, on which LibTorch builds expandable segments

// NOLINTBEGIN(performance-no-int-to-ptr): the driver's addresses and handles are integers
CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t /*alignment*/,
                             CUdeviceptr /*wanted*/, unsigned long long /*flags*/) {
  *address = reinterpret_cast<CUdeviceptr>(new_addresses(bytes));
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long /*flags*/) {
  const Physical made{properties->location.id, static_cast<int64_t>(bytes)};
  if (!reserve(made.device, made.bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new Physical(made));
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const std::unique_ptr<Physical> released(reinterpret_cast<Physical*>(handle));
  reserve(released->device, -released->bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t /*offset*/,
                  CUmemGenericAllocationHandle /*handle*/, unsigned long long /*flags*/) {
  map_bytes(reinterpret_cast<void*>(address), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  unmap_bytes(reinterpret_cast<void*>(address), bytes);
  return CUDA_SUCCESS;
}
// NOLINTEND(performance-no-int-to-ptr)

}  // extern "C"

STUB(cuMemAddressFree)
STUB(cuMemSetAccess)
NOT_EMULATED(cudaHostRegister)
NOT_EMULATED(cudaMallocAsync)
