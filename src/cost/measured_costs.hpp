#pragma once

#include <span>
#include <vector>

#include "actorpp/events.hpp"
#include "cost/costs.hpp"
#include "mesh/layout.hpp"
#include "spec/model_spec.hpp"

namespace actorpp {

/// The costs that explain one step's profiles, and so hold for any split of the same schedule.
/// Identical layers (twins) do equal work, so a difference in their times means a slow stage.
/// `prior` fills in what the step cannot show: links, B's share of a fused backward, and how
/// stages compare when they hold no twins. `expert_load` says which twins wait for a busy expert.
Costs measured_costs(const ModelSpec& model, const Layout& layout,
                     const std::vector<WorkerProfile>& workers, Costs prior,
                     std::span<const ExpertLoad> expert_load = {});

/// Of measurements of one model; at least one.
Costs mean_costs(std::span<const Costs> steps);

}  // namespace actorpp
