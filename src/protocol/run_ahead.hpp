#pragma once

#include <algorithm>

namespace actorpp::protocol {

/// Decides whether a step may start on the assumption that the one before it is neither clipped
/// nor skipped. A wrong assumption wastes the warm-up forwards, so each one doubles the number of
/// plain steps that must come first.
class RunAheadPolicy {
 public:
  /// `plain_at_first`: nothing suggests that the first steps will be clipped or skipped.
  explicit RunAheadPolicy(bool plain_at_first) : plain_steps_(plain_at_first ? 1 : 0) {}

  bool allows() const { return plain_steps_ >= needed_; }

  void note_update(bool plain, bool was_assumed) {
    plain_steps_ = plain ? plain_steps_ + 1 : 0;
    if (was_assumed && !plain) needed_ = std::min(2 * needed_, most_needed);
    if (plain_steps_ < 2 * most_needed) return;
    plain_steps_ = most_needed;
    needed_ = std::max(1, needed_ / 2);
  }

 private:
  static constexpr int most_needed = 32;

  int plain_steps_;  // in a row
  int needed_ = 1;
};

}  // namespace actorpp::protocol
