#pragma once

#include <deque>
#include <vector>

#include "tests/emulator/emulator.hpp"

namespace emulator {

/// A vector clock: for each stream, how much of its work is known to come first.
class Clock {
 public:
  uint64_t& of(size_t stream);
  void join(const Clock& other);

 private:
  std::vector<uint64_t> positions_;
};

/// Fails on two accesses to the same bytes, one of them a write, that nothing puts in order. It
/// goes by addresses, so it also finds a block that the allocator hands out too early.
class RaceDetector {
 public:
  /// `order` is what comes before `work` on its stream, and `host` what the host has seen end.
  void add(size_t stream, const Work& work, Clock& order, Clock& host);

 private:
  struct Past {
    uint64_t position = 0;
    Work work;  // without what it runs
  };
  std::vector<std::deque<Past>> past_;  // by stream
};

}  // namespace emulator
