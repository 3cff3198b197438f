#include "protocol/learning_rate.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace actorpp {

double learning_rate(const Topology::Optimizer& optimizer, int64_t step, int64_t steps) {
  const int64_t taken = step - 1;
  const int64_t warmup = optimizer.warmup_steps;
  if (taken < warmup) {
    return optimizer.lr * (static_cast<double>(taken) / static_cast<double>(warmup));
  }
  const double progress = static_cast<double>(taken - warmup) /
                          static_cast<double>(std::max<int64_t>(1, steps - warmup));
  switch (optimizer.schedule) {
    case Topology::RateSchedule::Linear:
      return optimizer.lr * (1 - progress);
    case Topology::RateSchedule::Cosine:
      return optimizer.lr * 0.5 * (1 + std::cos(std::numbers::pi * progress));
    case Topology::RateSchedule::Step: {
      const int64_t drops = (taken - warmup) / optimizer.step_size;
      return optimizer.lr * std::pow(optimizer.gamma, static_cast<double>(drops));
    }
    case Topology::RateSchedule::Constant:
      break;
  }
  return optimizer.lr;
}

}  // namespace actorpp
