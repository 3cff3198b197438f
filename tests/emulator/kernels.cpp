// The program's own kernels, compiled from their source for the CPU.

#include <cstdlib>
#include <map>
#include <span>

#include "ops/cuda/kernels/arguments.hpp"
#include "tests/emulator/emulator.hpp"
// Last, as CUDA's own headers use the names that it redefines.
#include "tests/emulator/cuda_language.hpp"

namespace emulator {
namespace {

using actorpp::ops::kernel::Matrix;

std::map<std::string, Kernel>& kernels() {
  static auto& all = *new std::map<std::string, Kernel>;
  return all;
}

/// How many matrices `Arguments` starts with.
template <class Arguments, class... Found>
constexpr size_t count_matrices() {
  if constexpr (requires { Arguments{Found{}..., Matrix{}}; }) {
    return count_matrices<Arguments, Found..., Matrix>();
  } else {
    return sizeof...(Found);
  }
}

/// Notes the matrices' accesses, and points them at their bytes.
void bind(Work& work, std::span<Matrix> matrices) {
  for (Matrix& x : matrices) {
    if (x.data == nullptr) continue;
    if (device_holding(x.data) != current_device()) fail(work.name + " has an operand elsewhere");
    if (x.rows * x.columns > 0) {
      work.accesses.push_back({x.data, static_cast<size_t>(x.columns * x.element_bytes), x.written,
                               static_cast<size_t>(x.rows),
                               static_cast<size_t>(x.stride * x.element_bytes)});
    }
    x.data = backing(x.data);
  }
}

/// Unless EMULATED_THREAD_ORDER names one, the orders take turns by the size of the launch, which
/// keeps a run's bits the same on any layout of streams.
fibers::Order order_for(dim3 grid) {
  static const int64_t given = setting("THREAD_ORDER", -1);
  return static_cast<fibers::Order>(given >= 0 ? given : grid.x * grid.y % 2);
}

template <class Arguments>
bool add_kernel(const std::string& name, void (*body)(const Arguments&)) {
  kernels()[name] = {
      Arguments::max_threads, [=](dim3 grid, dim3 block, const void* given) {
        Arguments arguments = *static_cast<const Arguments*>(given);
        Work work{name};
        bind(work, {reinterpret_cast<Matrix*>(&arguments), count_matrices<Arguments>()});
        if (computes_values() && !is_broken(name)) {
          work.run = [=] { fibers::run(grid, block, order_for(grid), [&] { body(arguments); }); };
        }
        return work;
      }};
  return true;
}

}  // namespace

bool is_broken(const std::string& name) {
  const char* broken = std::getenv("EMULATED_BROKEN_KERNEL");
  return broken != nullptr && name == broken;
}

const Kernel* own_kernel(const void* function) {
  for (const auto& [name, kernel] : kernels()) {
    if (&kernel == function) return &kernel;
  }
  return nullptr;
}

}  // namespace emulator

// NOLINTBEGIN(bugprone-macro-parentheses): they are types
#define ACTORPP_KERNEL(Arguments, Type)                                  \
  const bool has_##Arguments##_##Type = emulator::add_kernel<Arguments>( \
      #Arguments "_" #Type, [](const Arguments& a) { run<Type>(a); });
// NOLINTEND(bugprone-macro-parentheses)
#include "ops/cuda/kernels/all.cu"

extern "C" cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library,
                                            const char* name) {
  using namespace emulator;
  const auto found = kernels().find(name);
  if (library == nullptr || found == kernels().end()) return report(cudaErrorSymbolNotFound);
  *kernel = reinterpret_cast<cudaKernel_t>(&found->second);
  return cudaSuccess;
}

extern "C" cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* code,
                                           cudaJitOption* /*options*/, void** /*values*/,
                                           unsigned /*count*/, cudaLibraryOption* /*more*/,
                                           void** /*more_values*/, unsigned /*more_count*/) {
  if (std::memcmp(code, "\177ELF", 4) != 0) return emulator::report(cudaErrorInvalidKernelImage);
  *library = static_cast<cudaLibrary_t>(const_cast<void*>(code));
  return cudaSuccess;
}
