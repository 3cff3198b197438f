#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace emulator {

using Tensors = std::vector<at::Tensor>;

/// An operator's arguments, with the GPU's tensors seen as CPU tensors.
struct Call {
  c10::OperatorHandle op;
  c10::Stack arguments;
  uint64_t seed = 0;  // of the CUDA generator at the launch, for an operator that draws
  uint64_t offset = 0;

  bool has(const char* name) const { return op.schema().argumentIndexWithName(name).has_value(); }
  c10::IValue& operator[](const char* name) {
    return arguments.at(op.schema().argumentIndexWithName(name).value());
  }
  /// Undefined if it was not given.
  at::Tensor tensor(const char* name) {
    return has(name) && (*this)[name].isTensor() ? (*this)[name].toTensor() : at::Tensor();
  }
  at::Tensor wide(const char* name) { return tensor(name).to(at::kFloat); }
};

/// Computes an operator: it writes the arguments that the operator writes, and returns its results
/// in any type. Those that it leaves out or undefined are not filled in.
using Rule = Tensors (*)(Call&);
/// Null where the CPU's operator serves as it is.
Rule rule_for(const std::string& name);
Tensors as_on_cpu(Call& call);
Tensors attention_forward(Call& call);
Tensors attention_backward(Call& call);

/// Whole operators, in place of LibTorch's: flash attention, with cuDNN's limits and layouts.
void cudnn_attention(const c10::OperatorHandle& op, c10::Stack* stack);
void cudnn_attention_backward(const c10::OperatorHandle& op, c10::Stack* stack);

Tensors tensors_in(c10::ArrayRef<c10::IValue> values);
/// Its draws are not Philox's, but like those they depend on the seed and the offset alone.
at::Generator generator_at(uint64_t seed, uint64_t offset);

// What kernels assume with no check in their host code.
void expect_dense(Call& call, const char* name);
void expect_aligned(Call& call, const char* name);

}  // namespace emulator
