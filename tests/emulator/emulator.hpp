#pragma once

#include <cuda_runtime_api.h>
#include <library_types.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

// What the parts of the emulated GPU share. Nothing here knows LibTorch.
namespace emulator {

/// Ends the process with SIGABRT.
[[noreturn]] void fail(const std::string& text);
/// The number in the variable EMULATED_<name>.
int64_t setting(const char* name, int64_t otherwise);
/// False under --no-values, where device memory has addresses but no bytes.
bool computes_values();

// ---- The figures of --counts

void count(const std::string& name, int64_t more = 1);
void count_nccl(const std::string& name);
void count_peak(const std::string& name, int64_t value);

// ---- Devices. An ordinal is this process's, after CUDA_VISIBLE_DEVICES.

int visible_devices();
int physical_device(int ordinal);
int& current_device();
int capability();
/// Returns `error`, and keeps it for cudaGetLastError.
cudaError_t report(cudaError_t error);

// ---- Memory. A device address faults when the host reads it; its bytes are at `backing`.

size_t device_capacity();
/// -1 for a host address.
int device_holding(const void* address);
inline bool on_device(const void* address) { return device_holding(address) >= 0; }
bool is_pinned(const void* address);
/// A host address is returned as it is.
char* backing(const void* address);
/// Takes memory that has no address, or gives it back. False if the device is full.
bool reserve(int device, int64_t bytes);

// ---- Streams. Each is a thread with a queue.

/// `rows` runs of `bytes` bytes, each `pitch` bytes after the one before.
struct Access {
  const void* address = nullptr;
  size_t bytes = 0;
  bool writes = false;
  size_t rows = 1;
  size_t pitch = 0;
};
struct Work {
  std::string name;
  std::vector<Access> accesses;
  std::function<void()> run;  // may be empty
  bool eager = false;         // another process waits for it, so it starts without being asked for
  /// Set once its accesses are over, for work whose end another process may see before this one.
  std::shared_ptr<std::atomic<bool>> over;
};
/// `stream` itself, or for null that device's default stream.
cudaStream_t resolve(cudaStream_t stream, int device = current_device());
int device_of(cudaStream_t stream);
void enqueue(cudaStream_t stream, Work work);
void synchronize_all_devices();

// ---- The program's own kernels, which run as fibers

struct Kernel {
  unsigned max_threads = 0;
  std::function<Work(dim3 grid, dim3 block, const void* arguments)> bind;
};
/// Null for one of LibTorch's.
const Kernel* own_kernel(const void* function);
/// Whether EMULATED_BROKEN_KERNEL names it.
bool is_broken(const std::string& name);

// ---- cuBLASLt, where the program calls it itself

/// Column-major, with host addresses: d = op(a) @ op(b) * a_scale * b_scale + beta * c + bias.
struct Product {
  struct Operand {
    void* data = nullptr;
    cudaDataType_t type = CUDA_R_32F;
    int64_t rows = 0;
    int64_t columns = 0;
    int64_t stride = 0;
    bool transposed = false;
  };
  Operand a, b, c, d, a_scale, b_scale, bias;
  /// With block scales, how many of d's rows or columns share one. A scale's operand is then
  /// [blocks of those, blocks of 128 terms of the sum].
  int64_t a_block = 0;
  int64_t b_block = 0;
};
/// Set by the operators' half, which has LibTorch to compute with.
extern void (*multiply)(const Product& product);

// ---- Graphs. These take resolved streams.

bool is_capturing(cudaStream_t stream);
/// Moves `work` into the stream's capture, if it has one.
bool capture(cudaStream_t stream, Work& work);
/// Leaves launches to be counted at each replay, if this thread is capturing.
bool capture_launches(int64_t launches);
/// The error of a call that allocates, frees or asks the device, if a capture forbids those.
cudaError_t refuse_unsafe_call();
/// Likewise for a wait for that stream or a query of it. Null stands for the whole device.
cudaError_t refuse_wait_for(cudaStream_t awaited);

// ---- LibTorch's launches. None of its kernels runs, so each must belong to an emulated operator.

struct Operator {
  std::string name;
  bool dry = false;  // its copies, fills and inner operators are dropped too
  std::function<void(cudaStream_t)> on_launch;
};
/// This thread's, or null.
Operator*& current_operator();
/// Tells the current operator of a kernel, or of a copy or fill that was dropped.
void note_launch(cudaStream_t stream);
/// Thrown through a dry operator that reads values back, since it has none to read.
struct ReadsBack {};

}  // namespace emulator

// Defines a function whose arguments do not matter. The label keeps it from clashing with the
// headers' declaration.
#define STUB(name, ...)                        \
  extern "C" int stub_##name() __asm__(#name); \
  int stub_##name() {                          \
    __VA_ARGS__;                               \
    return 0;                                  \
  }
#define NOT_EMULATED(name) STUB(name, emulator::fail(#name " is not emulated"))
