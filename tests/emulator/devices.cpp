// The devices, as the CUDA runtime and the driver describe them. A call that the emulator lacks
// reaches the real runtime, which fails for want of a driver.
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <numeric>
#include <sstream>
#include <utility>

#include "tests/emulator/emulator.hpp"

namespace emulator {
namespace {

// As in cuda.h.
constexpr int driver_finds_no_device = 100;
constexpr int rdma_with_virtual_memory = 110;

thread_local cudaError_t last_error = cudaSuccess;

// As in CUDA, the list ends at the first entry that names no device.
const std::vector<int>& physical_devices() {
  static const std::vector<int>& devices = *[] {
    auto* found = new std::vector<int>(setting("GPUS", 1));
    std::iota(found->begin(), found->end(), 0);
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    if (visible == nullptr) return found;
    const auto all = std::ssize(std::exchange(*found, {}));
    std::istringstream list(visible);
    for (int device = 0; list >> device && device >= 0 && device < all; list.ignore()) {
      found->push_back(device);
    }
    return found;
  }();
  return devices;
}

/// The operators' half links LibTorch, which most processes that inherit the preload never load.
void load_operators() {
  if (dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD) == nullptr) return;
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&load_operators), &self);
  const auto path =
      std::filesystem::path(self.dli_fname).replace_filename("libemulated-operators.so");
  if (dlopen(path.c_str(), RTLD_NOW) == nullptr) fail(dlerror());
}

}  // namespace

int visible_devices() { return static_cast<int>(physical_devices().size()); }
int physical_device(int ordinal) { return physical_devices().at(ordinal); }
int capability() { return static_cast<int>(setting("CAPABILITY", 90)); }
cudaError_t report(cudaError_t error) { return last_error = error; }

int& current_device() {
  thread_local int device = 0;
  return device;
}

}  // namespace emulator

using namespace emulator;

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible_devices();
  if (*count == 0) return report(cudaErrorNoDevice);
  load_operators();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= visible_devices()) return report(cudaErrorInvalidDevice);
  current_device() = device;
  return cudaSuccess;
}

// An H100 SXM's, from the table of compute capabilities in the CUDA C++ Programming Guide.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (device < 0 || device >= visible_devices()) return report(cudaErrorInvalidDevice);
  cudaDeviceProp& p = *properties = {};
  std::snprintf(p.name, sizeof p.name, "Emulated H100");
  std::snprintf(p.uuid.bytes, sizeof p.uuid.bytes, "emulated-%hhu",
                static_cast<unsigned char>(physical_device(device)));
  p.major = capability() / 10;
  p.minor = capability() % 10;
  p.totalGlobalMem = device_capacity();
  p.warpSize = 32;
  p.multiProcessorCount = 132;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.maxThreadsPerMultiProcessor = 2048;
  p.maxBlocksPerMultiProcessor = 32;
  p.maxGridSize[0] = 2147483647;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.regsPerBlock = p.regsPerMultiprocessor = 65536;
  p.sharedMemPerBlock = 48 << 10;
  p.sharedMemPerBlockOptin = 227 << 10;
  p.sharedMemPerMultiprocessor = 228 << 10;
  p.l2CacheSize = 50 << 20;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp p{};
  if (const cudaError_t error = cudaGetDeviceProperties(&p, device)) return error;
  const std::pair<cudaDeviceAttr, size_t> known[] = {
      {cudaDevAttrComputeCapabilityMajor, p.major},
      {cudaDevAttrComputeCapabilityMinor, p.minor},
      {cudaDevAttrMultiProcessorCount, p.multiProcessorCount},
      {cudaDevAttrMaxThreadsPerBlock, p.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, p.maxThreadsPerMultiProcessor},
      {cudaDevAttrClockRate, 1980000},  // in kHz
      {cudaDevAttrMemoryClockRate, 2619000},
      {cudaDevAttrWarpSize, p.warpSize},
      {cudaDevAttrMaxRegistersPerBlock, p.regsPerBlock},
      {cudaDevAttrMaxRegistersPerMultiprocessor, p.regsPerMultiprocessor},
      {cudaDevAttrMaxBlocksPerMultiprocessor, p.maxBlocksPerMultiProcessor},
      {cudaDevAttrMaxGridDimX, p.maxGridSize[0]},
      {cudaDevAttrMaxSharedMemoryPerBlock, p.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, p.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, p.sharedMemPerMultiprocessor}};
  const auto* found = std::ranges::find(known, attribute, [](const auto& x) { return x.first; });
  if (found == std::end(known))
    fail("device attribute " + std::to_string(attribute) + " is not emulated");
  *value = static_cast<int>(found->second);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int /*device*/, int /*peer*/) {
  *can = static_cast<int>(setting("PEER_ACCESS", 1));
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

// LibTorch looks up many of the driver's functions at once, and calls few of them.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* result) {
  void (*const missing)() = [] {
    fail("a function of the driver that is not emulated was called");
  };
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(missing);
  if (result != nullptr) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// ---- The driver

int cuInit(unsigned /*flags*/) { return visible_devices() > 0 ? 0 : driver_finds_no_device; }

int cuDeviceGetCount(int* count) {
  *count = visible_devices();
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return 0;
}

// CUTLASS describes its operands for a kernel that is dropped here.
int cuTensorMapEncodeTiled() { return 0; }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = 0;
  if (attribute == rdma_with_virtual_memory) return 0;
  return cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(attribute), device);
}

int cuDevicePrimaryCtxGetState(int /*device*/, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return 0;
}

int cuCtxGetCurrent(void** context) {
  *context = &current_device();
  return 0;
}

}  // extern "C"

STUB(cuCtxSetCurrent)
STUB(cudaDeviceEnablePeerAccess)
STUB(cudaProfilerStart)
STUB(cudaProfilerStop)
