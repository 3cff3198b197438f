#include "ops/cpu/halves.hpp"

#include <ATen/EmptyTensor.h>

#include "ops/cpu/support.hpp"

namespace actorpp::ops::cpu::halves {
namespace {

uint16_t* bits_of(const at::Tensor& x) { return static_cast<uint16_t*>(x.data_ptr()); }

HalfFormat format_of(const at::Tensor& x) {
  return x.scalar_type() == at::kHalf ? HalfFormat::Fp16 : HalfFormat::Bf16;
}

/// Whether each slice along the first dimension is contiguous.
bool has_dense_rows(const at::Tensor& x) {
  return x.is_contiguous() ||
         (x.stride(-1) == 1 && (x.dim() == 2 || (x.dim() == 3 && x.stride(1) == x.size(2))));
}

/// Calls body(offset in x, offset in a contiguous copy, count) over `x`, which has dense rows.
template <class Body>
void each_run(const at::Tensor& x, const Body& body) {
  if (x.is_contiguous()) {
    return parallel_for(x.numel(), 1,
                        [&](int64_t begin, int64_t end) { body(begin, begin, end - begin); });
  }
  const int64_t length = x.numel() / x.size(0);
  const int64_t stride = x.stride(0);
  parallel_for(x.size(0), length, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row * stride, row * length, length);
  });
}

}  // namespace

at::Tensor empty(at::IntArrayRef sizes, at::ScalarType type) {
  return at::Tensor(at::detail::empty_cpu(sizes, type));
}

at::Tensor widened(const Kernels& kernels, const at::Tensor& x) {
  if (!x.defined() || !takes(x)) return x;
  if (x.is_non_overlapping_and_dense()) {
    at::Tensor result(at::detail::empty_strided_cpu(x.sizes(), x.strides(), at::kFloat));
    parallel_for(x.numel(), 1,
                 [&, from = bits_of(x), to = floats(result)](int64_t at, int64_t end) {
                   kernels.widen(format_of(x), from + at, to + at, end - at);
                 });
    return result;
  }
  if (!has_dense_rows(x)) return x.to(at::kFloat);
  at::Tensor result = empty_floats(x.sizes());
  each_run(x,
           [&, from = bits_of(x), to = floats(result)](int64_t at, int64_t dense, int64_t count) {
             kernels.widen(format_of(x), from + at, to + dense, count);
           });
  return result;
}

void round_into(const Kernels& kernels, const at::Tensor& out, const at::Tensor& x) {
  if (!x.is_contiguous() || !has_dense_rows(out)) {
    out.copy_(x);
    return;
  }
  each_run(out, [&, from = floats(x), to = bits_of(out)](int64_t at, int64_t dense, int64_t count) {
    kernels.narrow(format_of(out), from + dense, to + at, count);
  });
}

}  // namespace actorpp::ops::cpu::halves
