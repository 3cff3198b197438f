#include "ops/cuda/kernel_table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <mutex>

#include "actorpp/error.hpp"
#include "device/cuda_module.hpp"
#include "device/failure.hpp"
#include "ops/cuda/self_checks.hpp"

namespace actorpp::ops::cuda {
namespace {

constexpr std::array kernel_types = {at::kFloat, at::kBFloat16, at::kHalf};

/// Past the end for a type that has no kernels.
size_t kernel_type_index(at::ScalarType type) {
  return std::ranges::find(kernel_types, type) - kernel_types.begin();
}

bool are_kernels_wanted() {
  const char* given = std::getenv("ACTORPP_FUSED_KERNELS");
  const std::string_view value = given != nullptr ? given : "";
  if (value.empty() || value == "1" || value == "0") return value != "0";
  throw InputError(fmt::format(
      "ACTORPP_FUSED_KERNELS is {:?}; set it to 0 for LibTorch's operators, or to 1", value));
}

CheckedKernels check_kernels(at::Device gpu, at::ScalarType type) {
  constexpr std::string_view cost = "which are slower, and may take more memory than `check` says";
  if (!are_kernels_wanted()) {
    return {{}, {fmt::format("ACTORPP_FUSED_KERNELS is 0, so LibTorch's operators run, {}", cost)}};
  }
  const int capability = device_of(gpu).compute_capability();
  if (!cuda_module().launcher().has_kernels_for(capability)) {
    return {{},
            {fmt::format("there are no fused kernels for compute capability {}.{}, so LibTorch's "
                         "operators run, {}",
                         capability / 10, capability % 10, cost)}};
  }
  CheckedKernels checked;
  for (const SelfCheck& check : self_checks()) {
    if (!check.applies(capability, type)) continue;
    bool passed = false;
    const std::string error = failure_in([&] { passed = passes(check, gpu, type); });
    if (passed) {
      check.install(checked.table);
      continue;
    }
    checked.notices.push_back(
        fmt::format("the fused kernel for {} {} on this GPU, so LibTorch's own operators run in "
                    "its place, {}{}",
                    check.name, error.empty() ? "does not give LibTorch's result" : "fails", cost,
                    error.empty() ? "" : ". " + error));
  }
  return checked;
}

}  // namespace

const CheckedKernels& checked_kernels(at::Device gpu, at::ScalarType type) {
  struct Entry {
    std::once_flag once;
    CheckedKernels kernels;
  };
  static auto& all = *new std::array<std::array<Entry, kernel_types.size()>,
                                     std::numeric_limits<c10::DeviceIndex>::max() + 1>;
  Entry& own = all.at(gpu.index()).at(kernel_type_index(type));
  std::call_once(own.once, [&] { own.kernels = check_kernels(gpu, type); });
  return own.kernels;
}

const KernelTable& kernels_for(const at::Tensor& x, at::ScalarType type) {
  static constexpr KernelTable defaults;
  const bool fused = x.is_cuda() && x.numel() > 0 && kernel_type_index(type) < kernel_types.size();
  return fused ? checked_kernels(x.device(), type).table : defaults;
}

}  // namespace actorpp::ops::cuda
