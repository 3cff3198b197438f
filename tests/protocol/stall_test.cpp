#include <doctest/doctest.h>

#include "protocol/stall_detector.hpp"

namespace actorpp::protocol {
namespace {

using State = WorkerProgress::State;

/// Two ranks with a stage each, which beat once a second. The second is in a layer.
struct WatchedJob {
  explicit WatchedJob(std::optional<double> stall_seconds, const Order& order = Train{7})
      : detector(settings(stall_seconds), {.ranks = 2, .schedule = make_schedule("1f1b", {2})}) {
    detector.watch(&order);
  }
  static Topology::Supervisor settings(std::optional<double> stall_seconds) {
    Topology::Supervisor made;
    made.timeout_seconds = 30;
    made.stall_timeout_seconds = stall_seconds;
    return made;
  }

  /// Returns the first verdict, if one comes within that time.
  std::string beat_for(int seconds) {
    for (; seconds > 0; --seconds) {
      now += 1;
      if (second_beats) detector.receive({{second}}, now);
      if (const auto verdict = detector.receive({{first}}, now)) return *verdict;
    }
    return "";
  }

  StallDetector detector;
  WorkerProgress first{0, 0, State::WaitingForMessage, Receive{1, {0, 2, true}}};
  WorkerProgress second{1, 0, State::Running, Compute{{ActionKind::Forward, 1, 2}}, 5};
  bool second_beats = true;
  double now = 0;
};

TEST_CASE("a stall names the worker that is stuck, and not those that wait for it") {
  WatchedJob job(10);
  CHECK(job.beat_for(9).empty());
  CHECK(job.beat_for(2) ==
        "no worker has made progress in step 7 for 10 s: rank 1 (stage 1) is stuck in the forward "
        "of microbatch 2, at layer 5; raise supervisor.stall_timeout if it is only slow");
}

TEST_CASE("where all workers wait, a stall names what for") {
  WatchedJob job(10);
  job.second.state = State::Idle;
  CHECK(job.beat_for(11).find("rank 0 (stage 0) is stuck in receiving the gradients of microbatch "
                              "2 from stage 1;") != std::string::npos);
}

TEST_CASE("slow progress, a suspended job, a slow disk and a lost rank are no stall") {
  WatchedJob job(10);
  for (; job.second.counter < 5; ++job.second.counter) CHECK(job.beat_for(7).empty());
  job.now += 1000;
  CHECK(job.beat_for(5).empty());
  job.second_beats = false;
  ++job.first.counter;
  CHECK(job.beat_for(60).empty());
  CHECK_FALSE(job.beat_for(5).empty());  // the transport would have reported a lost rank by now
  CHECK(WatchedJob(10, Export{}).beat_for(100).empty());
}

TEST_CASE("the automatic timeout grows with the longest step") {
  CHECK(WatchedJob(std::nullopt).beat_for(299).empty());
  CHECK_FALSE(WatchedJob(std::nullopt).beat_for(301).empty());
  WatchedJob slow(std::nullopt);
  slow.detector.note_step(100);
  CHECK(slow.beat_for(999).empty());
  CHECK_FALSE(slow.beat_for(2).empty());
}

TEST_CASE("NCCL is given up sooner, but only once no worker computes") {
  WatchedJob job(std::nullopt);
  job.first.state = State::WaitingForNccl;
  CHECK(job.beat_for(100).empty());
  job.second = {1, 1, State::ConnectingNccl, Send{}};
  CHECK(job.beat_for(119).empty());
  job.second = {1, 2, State::WaitingForNccl, WaitReduce{}};
  CHECK(job.beat_for(29).empty());
  CHECK(job.beat_for(2).starts_with("an NCCL operation in step 7 did not end within 30 s: rank 0"));
}

}  // namespace
}  // namespace actorpp::protocol
