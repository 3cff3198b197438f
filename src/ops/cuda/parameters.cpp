#include <algorithm>
#include <bit>
#include <cmath>

#include "ops/cuda/fused.hpp"
#include "ops/cuda/launch.hpp"

namespace actorpp::ops::cuda::fused {
namespace {

at::Tensor reduce_by_blocks(const at::Tensor& x, bool maximum, int64_t most_blocks) {
  constexpr int64_t thread_bytes = 64;  // in one round of the kernel's loop
  const at::Tensor flat = x.contiguous().view(-1);
  const int64_t work = at::ceil_div(static_cast<int64_t>(flat.nbytes()), thread_bytes);
  const int64_t threads = threads_for<kernel::Reduce>(work);
  const int64_t blocks = std::min(at::ceil_div(work, threads), most_blocks);
  at::Tensor partials = flat.new_empty({blocks}, maximum ? at::kFloat : at::kDouble);
  launch(flat, {{blocks, 1, 1}, {threads, 1}},
         kernel::Reduce{input(flat), output(partials), maximum});
  return partials;
}

}  // namespace

// There are few, since each warp of the cast reads them all.
at::Tensor maxima(const at::Tensor& x) { return reduce_by_blocks(x, /*maximum=*/true, 256); }

at::Tensor sum_of_squares(const at::Tensor& flat) {
  return reduce_by_blocks(flat, /*maximum=*/false, 4096).sum();
}

void adamw(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& average,
           const at::Tensor& square_average, const UpdateRule& rule, const AdamRule& adam,
           const at::Tensor& rounded) {
  TORCH_CHECK(weight.dim() == 1 && weight.scalar_type() == at::kFloat,
              "AdamW takes flat tensors in fp32");
  expect_same_type(weight, gradient, average, square_average);
  const auto narrow = [](double x) { return static_cast<float>(x); };
  // An unaligned start takes one more packet.
  const int64_t work = at::ceil_div<int64_t>(weight.numel(), kernel::fp32_packet) + 1;
  const int64_t threads = threads_for<kernel::AdamW>(work);
  launch(weight.device(), rounded.defined() ? rounded.scalar_type() : at::kBFloat16,
         {{at::ceil_div(work, threads), 1, 1}, {threads, 1}},
         kernel::AdamW{
             .weight = output(weight),
             .gradient = output(gradient),
             .average = output(average),
             .square_average = output(square_average),
             .rounded = output(rounded),
             .gradient_scale = narrow(rule.gradient_scale),
             .decay_factor = narrow(1 - rule.lr * rule.weight_decay),
             .beta2 = narrow(adam.beta2),
             .one_minus_beta1 = narrow(1 - adam.beta1),
             .one_minus_beta2 = narrow(1 - adam.beta2),
             .bias_correction2_sqrt = narrow(std::sqrt(1 - std::pow(adam.beta2, adam.update))),
             .epsilon = narrow(adam.epsilon),
             .step_size = narrow(rule.lr / (1 - std::pow(adam.beta1, adam.update)))});
}

void dequantize_nf4(const at::Tensor& out, const Nf4Values& values) {
  const at::Tensor rows = out.view({-1, out.size(-1)});
  kernel::DequantizeNf4 arguments{input(values.codes), input(values.maxima), output(rows),
                                  values.first, std::countr_zero<uint64_t>(values.group)};
  std::ranges::copy(nf4_levels, arguments.levels);
  launch(out, by_packets<kernel::DequantizeNf4>(rows.size(0), packets_in(rows.size(1))), arguments);
}

}  // namespace actorpp::ops::cuda::fused
