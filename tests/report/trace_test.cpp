#include "report/trace.hpp"

#include <map>
#include <set>

#include "tests/report/staged_run.hpp"
#include "tests/support/tensor_test.hpp"

namespace actorpp {
namespace {

using nlohmann::json;
using testing::StagedRun;

/// The name of the one slice that holds an end of an arrow.
std::string slice_under(const json& events, const json& end) {
  std::vector<std::string> names;
  for (const json& slice : events) {
    if (slice["ph"] != "X" || slice["tid"] != end["tid"]) continue;
    const double offset = end["ts"].get<double>() - slice["ts"].get<double>();
    if (offset >= 0 && offset <= slice["dur"].get<double>()) names.push_back(slice["name"]);
  }
  REQUIRE(names.size() == 1);
  return names[0];
}

std::set<int64_t> steps_in(const std::string& text) {
  std::set<int64_t> steps;
  const json trace = json::parse(text);
  for (const json& event : trace["traceEvents"]) {
    if (event["ph"] == "X") steps.insert(event["args"]["step"].get<int64_t>());
  }
  return steps;
}

TEST_CASE("a trace has an arrow for each message between stages, in each replica") {
  const testing::Scratch scratch;
  const Layout layout{
      .ranks = 2, .replicas = 2, .schedule = make_schedule("zbv", {.stages = 2, .chunks = 1})};
  const auto costs = equal_piece_costs(layout.schedule.stage_of_piece);
  const auto stages = time_schedule(layout.schedule, costs, KeepSpans::Yes).spans;
  TraceWriter trace(scratch.path() / "trace.json", layout);
  trace.add_step(1, {stages[0], stages[0], stages[1], stages[1]});

  const json events = json::parse(testing::text_of(scratch.path() / "trace.json"))["traceEvents"];
  std::map<int, json> starts;
  std::map<std::string, int> arrows;
  for (const json& event : events) {
    CHECK(event["pid"] == event["tid"].get<int>() / 2);
    if (event["ph"] == "s") starts[event["id"]] = event;
    if (event["ph"] != "f") continue;
    const json& start = starts.at(event["id"]);
    CHECK(start["tid"].get<int>() % 2 == event["tid"].get<int>() % 2);
    ++arrows[slice_under(events, start) + ">" + slice_under(events, event)];
  }
  CHECK(arrows ==
        std::map<std::string, int>{{"0F0>1F0", 2}, {"2F0>3F0", 2}, {"3I0>2I0", 2}, {"1I0>0I0", 2}});
}

TEST_CASE_FIXTURE(StagedRun, "the chosen steps are traced as they end, and a restart loses none") {
  topology.output.trace = {2, 4};
  {
    RunReport report = start();
    for (const int number : {1, 2, 3}) report.record(step(number));
    CHECK(steps_in(file("trace.json")) == std::set<int64_t>{2, 3});
  }
  RunReport report = start();
  for (const int number : {4, 5}) report.record(step(number));
  CHECK(steps_in(file("trace.json")) == std::set<int64_t>{4});
  CHECK(steps_in(file("trace-before-step-4.json")) == std::set<int64_t>{2, 3});
}

}  // namespace
}  // namespace actorpp
