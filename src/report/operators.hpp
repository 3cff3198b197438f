#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "actorpp/events.hpp"
#include "report/ceilings.hpp"

namespace actorpp::report {

/// Means for one worker in one step.
struct OperatorRow {
  std::string name;
  double calls = 0;
  double seconds = 0;
  double share = 0;  // of the step
  double flops = 0;
  double bytes = 0;
  std::string bound;  // the ceiling that it is nearer to: "flops", "memory", or empty
  double ceiling_share = 0;
};

/// operators.json.
struct OperatorTable {
  int64_t first_step = 0;
  int64_t last_step = 0;
  double step_seconds = 0;
  Ceilings ceilings;
  std::vector<OperatorRow> rows;  // longest first; their shares add up to 1
};

/// Sums up the profiled steps in constant memory.
class OperatorMeter {
 public:
  /// Passes over a step that was not profiled.
  void add(const StepEvent& step);
  bool empty() const { return worker_steps_ == 0; }
  OperatorTable table(const Ceilings& ceilings) const;

 private:
  std::map<std::string, OperatorSeconds> totals_;
  int64_t first_step_ = 0;
  int64_t last_step_ = 0;
  double worker_steps_ = 0;
  double worker_seconds_ = 0;
};

std::string to_json_text(const OperatorTable& table);

/// Empty if there is no such file. Throws InputError for a damaged one.
std::optional<OperatorTable> read_operators(const std::filesystem::path& file);

}  // namespace actorpp::report
