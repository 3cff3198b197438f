#include <ATen/ceil_div.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "ops/cpu/halves.hpp"
#include "ops/cpu/support.hpp"
#include "ops/cpu/tuned.hpp"
#include "ops/random_bits.hpp"

namespace actorpp::ops::cpu {
namespace {

// Flat tensors are split at fixed offsets, so that no sum depends on the thread count.
constexpr int64_t block_length = fill_row_length;

/// Calls body(first element, element count).
template <class Body>
void each_block(const at::Tensor& flat, const Body& body) {
  const int64_t total = flat.numel();
  parallel_for(
      at::ceil_div(flat.numel(), block_length), block_length, [&](int64_t begin, int64_t end) {
        for (int64_t at = begin * block_length; at < end * block_length; at += block_length) {
          body(at, std::min(block_length, total - at));
        }
      });
}

void fill(decltype(Kernels::fill_normal) kernel, const at::Tensor& out, uint64_t key,
          double spread) {
  each_block(out, [&](int64_t at, int64_t count) {
    kernel(floats(out) + at, count, key, at / block_length, static_cast<float>(spread));
  });
}

}  // namespace

void fill_normal(const Kernels& kernels, const at::Tensor& out, uint64_t key, double deviation) {
  fill(kernels.fill_normal, out, key, deviation);
}

void fill_uniform(const Kernels& kernels, const at::Tensor& out, uint64_t key, double bound) {
  fill(kernels.fill_uniform, out, key, bound);
}

void adamw(const Kernels& kernels, const at::Tensor& weight, const at::Tensor& gradient,
           const at::Tensor& average, const at::Tensor& square_average, const UpdateRule& rule,
           const AdamRule& adam, const at::Tensor& rounded) {
  const AdamFactors factors{
      .gradient_scale = static_cast<float>(rule.gradient_scale),
      .decay = static_cast<float>(1 - rule.lr * rule.weight_decay),
      .one_less_beta1 = static_cast<float>(1 - adam.beta1),
      .beta2 = static_cast<float>(adam.beta2),
      .one_less_beta2 = static_cast<float>(1 - adam.beta2),
      .root_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(adam.beta2, adam.update))),
      .epsilon = static_cast<float>(adam.epsilon),
      .step_size = static_cast<float>(rule.lr / (1 - std::pow(adam.beta1, adam.update)))};
  each_block(weight, [&](int64_t at, int64_t count) {
    kernels.adamw(floats(weight) + at, floats(gradient) + at, floats(average) + at,
                  floats(square_average) + at, count, factors);
  });
  if (rounded.defined()) halves::round_into(kernels, rounded, weight);
}

void sgd(const Kernels& kernels, const at::Tensor& weight, const at::Tensor& gradient,
         const at::Tensor& velocity, const UpdateRule& rule, double momentum) {
  const SgdFactors factors{.gradient_scale = static_cast<float>(rule.gradient_scale),
                           .weight_decay = static_cast<float>(rule.weight_decay),
                           .momentum = static_cast<float>(momentum),
                           .lr = static_cast<float>(rule.lr)};
  each_block(weight, [&](int64_t at, int64_t count) {
    kernels.sgd(floats(weight) + at, floats(gradient) + at,
                velocity.defined() ? floats(velocity) + at : nullptr, count, factors);
  });
}

at::Tensor sum_of_squares(const Kernels& kernels, const at::Tensor& flat) {
  std::vector<double> sums(at::ceil_div(flat.numel(), block_length));
  each_block(flat, [&](int64_t at, int64_t count) {
    sums[at / block_length] = kernels.sum_of_squares(floats(flat) + at, count);
  });
  return double_scalar(std::accumulate(sums.begin(), sums.end(), 0.0));
}

}  // namespace actorpp::ops::cpu
