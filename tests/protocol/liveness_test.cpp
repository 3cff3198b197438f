#include "protocol/liveness.hpp"

#include <doctest/doctest.h>

using actorpp::protocol::Liveness;

namespace {

struct Loss {
  int rank = -1;
  double at = 0;
};

/// Watches from `rank` of four, with a timeout of 10 s, while all but `frozen` answer each beat.
Loss watch(int rank, int frozen) {
  Liveness liveness(rank, 4, 10, 0);
  for (int tenths = 0; tenths < 1000; ++tenths) {
    const Liveness::Verdict verdict = liveness.tick(tenths / 10.0);
    if (verdict.lost) return {*verdict.lost, tenths / 10.0};
    for (const int other : verdict.beat) {
      if (other != frozen) liveness.heard_from(other);
    }
  }
  return {};
}

}  // namespace

TEST_CASE("a frozen rank is named soon after the timeout, and a live one never") {
  CHECK(watch(0, -1).rank == -1);
  const Loss loss = watch(0, 2);
  CHECK(loss.rank == 2);
  CHECK(loss.at >= 10);
  CHECK(loss.at <= 12);
}

TEST_CASE("rank 1 names a frozen supervisor before the others would") {
  CHECK(watch(1, 0).rank == 0);
  CHECK(watch(3, 0).rank == 0);
  CHECK(watch(1, 0).at + 1 < watch(3, 0).at);
  CHECK(watch(3, 0).at <= 15);
}

TEST_CASE("a job that was suspended whole loses no rank") {
  Liveness liveness(0, 2, 10, 0);
  CHECK_FALSE(liveness.tick(3600).lost);
  CHECK_FALSE(liveness.tick(3601).lost);
}
