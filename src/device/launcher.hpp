#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <string>

namespace actorpp {

struct LaunchShape {
  std::array<int64_t, 3> grid = {1, 1, 1};
  std::array<int64_t, 2> block = {1, 1};
};

/// out = (a @ b) * a_scale * b_scale + addend, summed in fp32. The factors and the addend are as in
/// ops::matmul_into, and only factors in fp8 have scales.
struct Gemm {
  at::Tensor out;
  at::Tensor a;
  at::Tensor b;
  at::Tensor addend;
  at::Tensor a_scale;
  at::Tensor b_scale;
  bool fast_accumulation = false;
  int64_t a_block_rows = 0;  // as in ops::Scaled, for a and for b's transpose
  int64_t b_block_rows = 0;
};

/// Starts GPU work that ATen has no operator for, in the device's current stream.
class Launcher {
 public:
  virtual ~Launcher() = default;
  virtual bool has_kernels_for(int capability) const = 0;
  /// Whether cuBLASLt multiplies fp8 factors that have a scale for each block.
  virtual bool has_block_scales(int capability) const = 0;
  /// `arguments` points to the kernel's one parameter.
  virtual void launch(at::Device device, const std::string& kernel, const LaunchShape& shape,
                      void* arguments) = 0;
  /// Through cuBLASLt. False if it has no algorithm for these operands.
  virtual bool multiply(const Gemm& gemm) = 0;
};

}  // namespace actorpp
