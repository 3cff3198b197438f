#include "python/records.hpp"

namespace actorpp::python {

void bind_schedules(py::module_& module) {
  module.def("make_schedule", make_schedule, WithoutGil());
  module.def("schedule_names", schedule_names, WithoutGil());
  module.def("equal_piece_costs", equal_piece_costs);
  module.def("verify", verify, WithoutGil());
  module.def(
      "simulate_schedule",
      [](const Schedule& schedule, const std::vector<PieceCost>& costs, bool barrier) {
        return barrier ? simulate(schedule, costs) : simulate_without_barrier(schedule, costs);
      },
      WithoutGil());
  module.def(
      "add_schedule",
      [](const std::string& name, ScheduleGenerator generator) {
        // Never destroyed, since Python has ended before the registry does.
        const auto* kept = new ScheduleGenerator(std::move(generator));
        add_schedule(name, [kept](const ScheduleRequest& request) {
          try {
            return (*kept)(request);
          } catch (const py::error_already_set& error) {
            throw_as_ours(error);
          }
        });
      },
      WithoutGil());
}

}  // namespace actorpp::python
