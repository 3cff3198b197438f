#pragma once

#include <map>
#include <memory>

#include "actorpp/events.hpp"
#include "device/operator_scope.hpp"
#include "engine/stream_timer.hpp"
#include "program/instruction.hpp"

namespace actorpp {

/// Times one worker's operators through a step: ours, and LibTorch's that run outside ours. An
/// operator within another counts as that one.
class OperatorProfiler final : public OperatorObserver {
 public:
  explicit OperatorProfiler(StreamTimer& timer) : timer_(timer) {}

  /// Observes this thread until the result is dropped. What the instruction spends outside any
  /// operator counts as "other".
  std::shared_ptr<void> observe(const Instruction& instruction);

  /// The step so far. Settle the timer first.
  std::vector<OperatorSeconds> operators() const;

  void begin(std::string_view name, double flops, double bytes) override;
  void end() override;
  bool within_operator() const override { return depth_ > 0; }
  void add_work(double flops, double bytes) override;

 private:
  OperatorSeconds& entry(std::string_view name);

  StreamTimer& timer_;
  std::map<std::string, OperatorSeconds, std::less<>> entries_;
  bool observing_ = false;
  int depth_ = 0;
  OperatorSeconds* running_ = nullptr;
  StreamTimer::Stamp began_;
};

}  // namespace actorpp
