#include <doctest/doctest.h>

#include <algorithm>

#include "actorpp/schedule.hpp"
#include "schedule/timing.hpp"
#include "tests/support/scratch.hpp"

namespace actorpp {
namespace {

using doctest::Contains;
using testing::refusal;

Timing timed(const std::string& name, const ScheduleRequest& request) {
  const Schedule schedule = make_schedule(name, request);
  return time_schedule(schedule, equal_piece_costs(schedule.stage_of_piece, request.whole_share));
}

TEST_CASE("every schedule takes any stages and chunks, within its bubble and memory") {
  for (int p = 1; p <= 9; ++p) {
    for (int m = 1; m <= 30; ++m) {
      INFO("stages ", p, ", chunks ", m);
      const ScheduleRequest request{.stages = p, .chunks = m};
      const auto peak = [&](const char* name) {
        return std::ranges::max(timed(name, request).peak_memory);
      };
      CHECK(peak("gpipe") == m);
      CHECK(peak("1f1b") == std::min(p, m));
      CHECK(peak("zb-h1") == std::min(p, m));
      CHECK(peak("zb-h2") == std::min(2 * p - 1, m));
      CHECK(peak("zbv") == std::min(p, m));
      CHECK(timed("gpipe", request).makespan == 3 * (m + p - 1));
      CHECK(timed("1f1b", request).makespan == 3 * (m + p - 1));
      if (m >= p) CHECK(timed("zb-h1", request).makespan == 3 * m + p - 1);
      if (m >= 2 * p - 1) CHECK(timed("zb-h2", request).span == 3 * m);
      if (m >= 2 * p - 1) CHECK(timed("zbv", request).makespan == 3 * m + (p - 1) / 2.0);
      for (int v = 1; v <= 5; ++v) {
        const Timing timing = timed("interleaved", {.stages = p, .chunks = m, .virtual_stages = v});
        if (m >= p) CHECK(timing.makespan == doctest::Approx(3 * (m + (p - 1.0) / v)));
        CHECK(std::ranges::max(timing.peak_memory) < 3 * p);
      }
    }
  }
}

TEST_CASE("a piece may hold a different amount once its input gradient is done") {
  const Schedule schedule = make_schedule("zb-h1", {.stages = 4, .chunks = 8});
  const auto costs =
      equal_piece_costs(schedule.stage_of_piece, {.memory = 10, .memory_until_weight = 1});
  CHECK(time_schedule(schedule, costs).peak_memory == std::vector<double>{40, 31, 22, 13});
}

TEST_CASE("a placement is known before its schedule is made") {
  CHECK(piece_placements("zbv", 3).at(0) == std::vector{0, 1, 2, 2, 1, 0});
  CHECK(piece_placements("interleaved", 2, 3).at(0) == std::vector{0, 1, 0, 1, 0, 1});
  CHECK(piece_placements("auto", 2) ==
        std::vector<std::vector<int>>{{0, 1}, {0, 1, 1, 0}, {0, 1, 0, 1}});
  for (const std::string& name : schedule_names()) {
    const Schedule schedule = make_schedule(name, {.stages = 3, .chunks = 5});
    CHECK(std::ranges::count(piece_placements(name, 3), schedule.stage_of_piece) == 1);
  }
}

TEST_CASE("a request that cannot be met is refused") {
  const auto refused = [](const char* name, const ScheduleRequest& request) {
    return doctest::String(refusal([&] { make_schedule(name, request); }).c_str());
  };
  CHECK(refused("1F1B", {}) == "");
  CHECK(refused("zb", {}) ==
        Contains("choose gpipe, 1f1b, interleaved, zb-h1, zb-h2, zbv, dualpipev, auto"));
  CHECK(refused("1f1b", {.virtual_stages = 2}) == Contains("needs virtual_stages = 1, not 2"));
  CHECK(refused("zbv", {.virtual_stages = 1}) == Contains("needs virtual_stages = 2, not 1"));
  CHECK(refused("interleaved", {.virtual_stages = 0}) == Contains("at least 1"));
  CHECK(refused("gpipe", {.stages = 0}) == Contains("stages is 0"));
  CHECK(refused("gpipe", {.chunks = 65537}) == Contains("from 1 to 65536"));
  CHECK(refused("auto", {.stages = 4096, .chunks = 65536}) == Contains("to 16777216"));
  CHECK(refused("interleaved", {.stages = 4096, .virtual_stages = 1 << 30}) == Contains("pieces"));
}

TEST_CASE("an added schedule is verified and held to the request") {
  add_schedule("added", [](const ScheduleRequest& request) {
    Schedule schedule = make_schedule("gpipe", {request.stages, std::min(request.chunks, 4)});
    if (request.stages == 5) schedule.actions[4].pop_back();
    return schedule;
  });
  CHECK(make_schedule("added", {2, 3}).name == "added");
  CHECK_THROWS_WITH(make_schedule("added", {2, 5}), Contains("has 4 microbatches"));
  CHECK_THROWS_WITH(make_schedule("added", {5, 2}), Contains("4B1 (or 4I1 and 4W1) is miss"));
  CHECK_THROWS_AS(add_schedule("ZBV", [](const auto&) { return Schedule(); }), InputError);
  add_schedule("added", [](const auto& request) { return make_schedule("gpipe", request); });
}

}  // namespace
}  // namespace actorpp
