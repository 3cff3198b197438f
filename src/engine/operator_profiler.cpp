#include "engine/operator_profiler.hpp"

#include <ranges>

#include "engine/aten_observer.hpp"

namespace actorpp {
namespace {

constexpr std::string_view outside_operators = "other";

}  // namespace

std::shared_ptr<void> OperatorProfiler::observe(const Instruction& instruction) {
  // A layer may run instructions within its own, and Finish reads the times.
  if (observing_ || std::holds_alternative<Finish>(instruction)) return nullptr;
  observing_ = true;
  operator_observer = this;
  return {nullptr, [this, aten = observe_aten(), began = timer_.stamp()](void*) {
            operator_observer = nullptr;
            observing_ = false;
            // A device that has failed cannot be timed, and its error is on its way already.
            if (std::uncaught_exceptions() == 0)
              timer_.add(began, entry(outside_operators).seconds);
          }};
}

void OperatorProfiler::begin(std::string_view name, double flops, double bytes) {
  if (depth_++ > 0) return;
  running_ = &entry(name);
  ++running_->calls;
  running_->flops += flops;
  running_->bytes += bytes;
  began_ = timer_.stamp();
}

void OperatorProfiler::add_work(double flops, double bytes) {
  if (!running_->name.starts_with("aten::")) return;
  running_->flops += flops;
  running_->bytes += bytes;
}

void OperatorProfiler::end() {
  if (--depth_ > 0 || std::uncaught_exceptions() > 0) return;
  timer_.note(std::move(began_),
              [own = running_, other = &entry(outside_operators)](double from, double to) {
                own->seconds += to - from;
                other->seconds -= to - from;
              });
}

std::vector<OperatorSeconds> OperatorProfiler::operators() const {
  const auto all = entries_ | std::views::values;
  return {all.begin(), all.end()};
}

OperatorSeconds& OperatorProfiler::entry(std::string_view name) {
  const auto found = entries_.find(name);
  if (found != entries_.end()) return found->second;
  return entries_[std::string(name)] = {std::string(name)};
}

}  // namespace actorpp
