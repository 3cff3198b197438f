#pragma once

#include <vector>

#include "actorpp/schedule.hpp"
#include "cost/costs.hpp"
#include "mesh/layout.hpp"
#include "schedule/timing.hpp"
#include "spec/model_spec.hpp"

namespace actorpp {

/// One microbatch in each piece. Recomputing counts as B; memory is in bytes a sample. The
/// schedule needs no more than its placement.
std::vector<PieceCost> piece_costs(const ModelSpec& model, const Layout& layout,
                                   const Costs& costs);

struct StepTime {
  Timing timing;              // of the forwards and backwards
  double reduce_seconds = 0;  // from the makespan until every gradient is summed and in the norm
  double update_seconds = 0;  // the slowest optimizer, and what ZeRO's gathering adds to it

  double seconds() const {
    return timing.period.value_or(timing.makespan + reduce_seconds + update_seconds);
  }
};

StepTime predict_step(const ModelSpec& model, const Layout& layout, const Costs& costs,
                      KeepSpans keep_spans = KeepSpans::No);

/// By stage: what one of its workers sends in a step, and the seconds of that which no compute
/// hides. Between stages there are only bytes, as those waits are part of the bubble.
std::vector<ByAxis<Exchange>> stage_traffic(const ModelSpec& model, const Layout& layout,
                                            const Costs& costs);

}  // namespace actorpp
