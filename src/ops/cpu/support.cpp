#include "ops/cpu/support.hpp"

#include <ATen/EmptyTensor.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <vector>

#include "ops/cpu/tuned.hpp"

namespace actorpp::ops::cpu {

std::span<const Kernels* const> supported_kernels() {
  static const std::vector<const Kernels*> supported = [] {
    std::vector<const Kernels*> found;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
      found.push_back(&avx512::kernels);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
      found.push_back(&avx2::kernels);
#endif
    found.push_back(&baseline::kernels);
    return found;
  }();
  return supported;
}

void parallel_for(int64_t count, int64_t cost_each,
                  c10::function_ref<void(int64_t, int64_t)> body) {
  constexpr int64_t worth_a_thread = 32768;
  const int64_t grain = std::max<int64_t>(worth_a_thread / std::max<int64_t>(cost_each, 1), 1);
  if (count <= grain) return body(0, count);
  // This is at::parallel_for compiled inside LibTorch, so it runs on that library's own threads
  // whichever OpenMP our compiler has.
  const auto call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<decltype(body)*>(context))(begin, end);
  };
  TORCH_CHECK(torch_parallel_for(0, count, grain, call, &body) == AOTI_TORCH_SUCCESS,
              "a CPU kernel failed");
}

float* scratch(int64_t floats) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> lines;
  const size_t needed = floats / std::size(Line{}.values) + 1;
  if (lines.size() < needed) lines.resize(needed);
  return reinterpret_cast<float*>(lines.data());
}

at::Tensor empty_floats(at::IntArrayRef sizes) {
  return at::Tensor(at::detail::empty_cpu(sizes, at::kFloat));
}

at::Tensor double_scalar(double value) {
  at::Tensor scalar(at::detail::empty_cpu({}, at::kDouble));
  *scalar.data_ptr<double>() = value;
  return scalar;
}

}  // namespace actorpp::ops::cpu
