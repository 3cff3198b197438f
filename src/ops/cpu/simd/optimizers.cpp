#include "ops/cpu/simd/entries.hpp"
#include "ops/cpu/simd/math.hpp"

namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET {

void adamw(float* weight, float* gradient, float* average, float* square_average, int64_t count,
           AdamFactors factors) {
  each_vector(count, [=](int64_t at, int used) {
    const Floats scaled = load(gradient + at, used) * factors.gradient_scale;
    const Floats old_mean = load(average + at, used);
    const Floats mean = old_mean + (scaled - old_mean) * factors.one_less_beta1;
    const Floats square =
        load(square_average + at, used) * factors.beta2 + scaled * scaled * factors.one_less_beta2;
    const Floats denominator = square_root(square) * factors.root_correction + factors.epsilon;
    store(weight + at,
          load(weight + at, used) * factors.decay - factors.step_size * mean / denominator, used);
    store(average + at, mean, used);
    store(square_average + at, square, used);
    store(gradient + at, Floats{}, used);
  });
}

void sgd(float* weight, float* gradient, float* velocity, int64_t count, SgdFactors factors) {
  each_vector(count, [=](int64_t at, int used) {
    const Floats old_weight = load(weight + at, used);
    Floats direction =
        load(gradient + at, used) * factors.gradient_scale + old_weight * factors.weight_decay;
    if (velocity != nullptr) {
      direction += load(velocity + at, used) * factors.momentum;
      store(velocity + at, direction, used);
    }
    store(weight + at, old_weight - direction * factors.lr, used);
    store(gradient + at, Floats{}, used);
  });
}

double sum_of_squares(const float* x, int64_t count) {
  // Separate sums, which the compiler keeps in vectors.
  constexpr int ways = 2 * lanes;
  double sums[ways] = {};
  int64_t at = 0;
  for (; at + ways <= count; at += ways) {
    for (int way = 0; way < ways; ++way)
      sums[way] += static_cast<double>(x[at + way]) * x[at + way];
  }
  double total = 0;
  for (; at < count; ++at) total += static_cast<double>(x[at]) * x[at];
  for (const double sum : sums) total += sum;
  return total;
}

}  // namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET
