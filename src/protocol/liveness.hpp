#pragma once

#include <map>
#include <optional>
#include <vector>

namespace actorpp::protocol {

/// One rank's heartbeats. The supervisor's rank watches all others, and they all watch it.
class Liveness {
 public:
  Liveness(int rank, int ranks, double timeout_seconds, double now);

  struct Verdict {
    std::vector<int> beat;    // send each of these a heartbeat
    std::optional<int> lost;  // reported once
  };
  /// Call it at least every `interval_seconds`.
  Verdict tick(double now);
  void heard_from(int rank);

  double interval_seconds() const { return interval_seconds_; }

 private:
  double limit_seconds_;
  double interval_seconds_;
  double last_beat_at_;
  std::map<int, double> silence_seconds_;
};

}  // namespace actorpp::protocol
