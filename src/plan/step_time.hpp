#pragma once

#include <vector>

#include "actorpp/schedule.hpp"
#include "plan/costs.hpp"
#include "protocol/layout.hpp"
#include "schedule/timing.hpp"
#include "spec/model_spec.hpp"

namespace actorpp {

/// One microbatch in each piece. Recomputing counts as B; memory is in bytes a sample. Of the
/// schedule, only the placement is read.
std::vector<PieceCost> piece_costs(const ModelSpec& model, const Layout& layout,
                                   const Costs& costs);

struct StepTime {
  Timing timing;              // of the forwards and backwards
  double reduce_seconds = 0;  // from the makespan until every gradient is summed and in the norm
  double update_seconds = 0;  // the slowest optimizer

  double seconds() const { return timing.makespan + reduce_seconds + update_seconds; }
};

StepTime predict_step(const ModelSpec& model, const Layout& layout, const Costs& costs,
                      KeepSpans keep_spans = KeepSpans::No);

}  // namespace actorpp
