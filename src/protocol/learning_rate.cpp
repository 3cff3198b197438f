#include "protocol/learning_rate.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace actorpp {

int64_t warmup_steps(const Topology::Optimizer& optimizer, int64_t steps) {
  if (!optimizer.warmup_ratio) return optimizer.warmup_steps;
  return static_cast<int64_t>(std::ceil(*optimizer.warmup_ratio * static_cast<double>(steps)));
}

double learning_rate(const Topology::Optimizer& optimizer, int64_t step, int64_t steps) {
  const int64_t taken = step - 1;
  const int64_t warmup = warmup_steps(optimizer, steps);
  if (taken < warmup) {
    return optimizer.lr * (static_cast<double>(taken) / static_cast<double>(warmup));
  }
  using enum Topology::RateSchedule;
  const Topology::RateSchedule schedule = optimizer.schedule;
  if (schedule == Constant) return optimizer.lr;
  if (schedule == Step) {
    const int64_t drops = (taken - warmup) / optimizer.step_size;
    return std::max(optimizer.min_lr,
                    optimizer.lr * std::pow(optimizer.gamma, static_cast<double>(drops)));
  }
  const int64_t begin = schedule == Wsd ? std::max(warmup, steps - *optimizer.decay_steps) : warmup;
  const int64_t end = schedule == Wsd ? steps : optimizer.decay_steps.value_or(steps);
  const double progress = std::clamp(
      static_cast<double>(taken - begin) / static_cast<double>(std::max<int64_t>(1, end - begin)),
      0.0, 1.0);
  const double left =
      schedule == Cosine ? 0.5 * (1 + std::cos(std::numbers::pi * progress)) : 1 - progress;
  return optimizer.min_lr + (optimizer.lr - optimizer.min_lr) * left;
}

}  // namespace actorpp
