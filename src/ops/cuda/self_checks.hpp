#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "ops/cuda/kernel_table.hpp"

namespace actorpp::ops::cuda {

/// The same small operands each time, for a kernel or for its reference.
class CheckOperands;

/// Compares kernels that stand or fall together with LibTorch's operators on the CPU.
struct SelfCheck {
  std::string_view name;
  void (*install)(KernelTable& table);
  std::vector<at::Tensor> (*results)(const KernelTable& table, CheckOperands& make);
  bool (*applies)(int capability, at::ScalarType type) = [](int, at::ScalarType) { return true; };
};

std::span<const SelfCheck> self_checks();

/// It waits for the GPU.
bool passes(const SelfCheck& check, at::Device gpu, at::ScalarType type);

}  // namespace actorpp::ops::cuda
