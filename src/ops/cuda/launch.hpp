#pragma once

#include <ATen/ceil_div.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <string>

#include "device/cuda_module.hpp"
#include "ops/cuda/kernels/arguments.hpp"
#include "ops/random_bits.hpp"

// From tensors to a kernel's arguments. A Matrix does not keep its tensor alive, so a tensor needs
// a name until the launch: otherwise its memory could go to one of the kernel's results.
namespace actorpp::ops::cuda {

/// Whether x is a scalar, a vector, or rows of neighbouring elements, such as [rows, heads, width].
inline bool is_matrix(const at::Tensor& x) {
  if (!x.defined() || x.numel() == 0) return true;
  int64_t expected = 1;
  for (int64_t axis = x.dim() - 1; axis >= (x.dim() > 1 ? 1 : 0); expected *= x.size(axis--)) {
    if (x.size(axis) > 1 && x.stride(axis) != expected) return false;
  }
  return true;
}
inline at::Tensor as_matrix(const at::Tensor& x) { return is_matrix(x) ? x : x.contiguous(); }

inline kernel::Matrix matrix_of(const at::Tensor& x, bool written) {
  if (!x.defined()) return {};
  TORCH_CHECK(x.is_cuda() && is_matrix(x), "a kernel cannot take a tensor on ", x.device(),
              " with strides ", x.strides());
  const bool has_rows = x.dim() > 1;
  const int64_t columns = c10::multiply_integers(x.sizes().slice(has_rows ? 1 : 0));
  return {x.data_ptr(),
          has_rows ? x.size(0) : 1,
          columns,
          has_rows ? x.stride(0) : columns,
          static_cast<int>(x.itemsize()),
          written};
}
inline kernel::Matrix input(const at::Tensor& x) { return matrix_of(x, false); }
inline kernel::Matrix output(const at::Tensor& x) { return matrix_of(x, true); }

/// The kernels read these as the first one's type, unchecked.
inline void expect_same_type(const at::Tensor& first, const auto&... others) {
  TORCH_CHECK(((!others.defined() || others.scalar_type() == first.scalar_type()) && ...),
              "a kernel in ", first.scalar_type(), " has an operand of another type");
}

/// Whole warps for that many pieces of work, up to the kernel's limit.
template <class Arguments>
int64_t threads_for(int64_t work) {
  return std::clamp<int64_t>(at::round_up<int64_t>(work, 32), 32, Arguments::max_threads);
}
inline int64_t packets_in(int64_t columns) {
  return at::ceil_div<int64_t>(columns, kernel::packet);
}

/// A thread for each of the `packets` in each row, as kernel::own_row and own_packet find them.
template <class Arguments>
LaunchShape by_packets(int64_t rows, int64_t packets, int64_t most_across = 128) {
  const auto across = std::min<int64_t>(std::bit_ceil<uint64_t>(packets), most_across);
  const int64_t down = std::max<int64_t>(1, threads_for<Arguments>(rows * across) / across);
  return {{at::ceil_div(rows, down), at::ceil_div(packets, across), 1}, {across, down}};
}

template <class Arguments>
void launch(at::Device device, at::ScalarType type, const LaunchShape& shape, Arguments arguments) {
  const std::string name = Arguments::name;
  cuda_module().launcher().launch(device, name + "_" + c10::toString(type), shape, &arguments);
}
/// On `like`'s device, and for its type.
template <class Arguments>
void launch(const at::Tensor& like, const LaunchShape& shape, const Arguments& arguments) {
  launch(like.device(), like.scalar_type(), shape, arguments);
}

inline kernel::DropoutRule dropout_rule(double probability) {
  const double dropped = std::ldexp(double{static_cast<float>(probability)}, fraction_bits);
  return {static_cast<unsigned>(std::floor(dropped + 0.5)),
          static_cast<float>(probability < 1 ? 1 / (1 - probability) : 0)};
}

}  // namespace actorpp::ops::cuda
