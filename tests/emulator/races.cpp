#include "tests/emulator/races.hpp"

#include <algorithm>

namespace emulator {
namespace {

bool overlap(const Access& a, const Access& b) {
  const auto start = [](const Access& x, size_t row) {
    return reinterpret_cast<size_t>(x.address) + row * x.pitch;
  };
  if (start(a, a.rows - 1) + a.bytes <= start(b, 0)) return false;
  if (start(b, b.rows - 1) + b.bytes <= start(a, 0)) return false;
  for (size_t i = 0, j = 0; i < a.rows && j < b.rows;) {
    if (start(a, i) + a.bytes <= start(b, j)) {
      ++i;
    } else if (start(b, j) + b.bytes <= start(a, i)) {
      ++j;
    } else {
      return true;
    }
  }
  return false;
}

std::string describe(const Work& work, const Access& access, size_t stream) {
  return work.name + (access.writes ? " writes " : " reads ") +
         std::to_string(access.bytes * access.rows) + " bytes on stream " + std::to_string(stream);
}

}  // namespace

uint64_t& Clock::of(size_t stream) {
  if (positions_.size() <= stream) positions_.resize(stream + 1);
  return positions_[stream];
}

void Clock::join(const Clock& other) {
  for (size_t stream = 0; stream < other.positions_.size(); ++stream) {
    of(stream) = std::max(of(stream), other.positions_[stream]);
  }
}

void RaceDetector::add(size_t stream, const Work& work, Clock& order, Clock& host) {
  if (work.accesses.empty()) return;
  if (past_.size() <= stream) past_.resize(stream + 1);
  for (size_t other = 0; other < past_.size(); ++other) {
    std::deque<Past>& past = past_[other];
    while (!past.empty() && past.front().position <= host.of(other)) past.pop_front();
    const uint64_t ordered = order.of(other);
    for (auto earlier = past.rbegin(); earlier != past.rend() && earlier->position > ordered;
         ++earlier) {
      if (earlier->work.over && *earlier->work.over) continue;
      for (const Access& theirs : earlier->work.accesses) {
        for (const Access& ours : work.accesses) {
          if (!(ours.writes || theirs.writes) || !overlap(ours, theirs)) continue;
          fail("race: " + describe(work, ours, stream) + ", not ordered after " +
               describe(earlier->work, theirs, other));
        }
      }
    }
  }
  past_[stream].push_back(
      {order.of(stream), {.name = work.name, .accesses = work.accesses, .over = work.over}});
}

}  // namespace emulator
