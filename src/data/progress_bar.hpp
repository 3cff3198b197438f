#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <string>

#include "actorpp/events.hpp"
#include "base/text.hpp"

namespace actorpp::data {

/// Whole lines, which survive mpirun and logs. Short work shows none, and long work ever fewer.
class ProgressBar {
 public:
  ProgressBar(std::string name, Notify notify)
      : name_(std::move(name)), notify_(std::move(notify)) {}

  void show(double share_done) {
    constexpr int width = 20;
    const double seconds = std::chrono::duration<double>(Clock::now() - began_).count();
    if (seconds < next_seconds_ || share_done <= 0) return;
    next_seconds_ = seconds + std::clamp(seconds / 5, 2.0, 60.0);
    const auto full = static_cast<int>(std::min(share_done, 1.0) * width);
    notify_(fmt::format("{} [{}{}] {:.0f}%, {} left", name_, std::string(full, '#'),
                        std::string(width - full, '-'), 100 * share_done,
                        seconds_text(seconds * std::max(0.0, 1 / share_done - 1))));
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::string name_;
  Notify notify_;
  Clock::time_point began_ = Clock::now();
  double next_seconds_ = 2;
};

}  // namespace actorpp::data
