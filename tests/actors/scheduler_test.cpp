#include <caf/policy/work_sharing.hpp>
#include <caf/scheduler/coordinator.hpp>

#include "actors/caf_glue.hpp"
#include "tests/support/tensor_test.hpp"

// CAF only prints a warning for a key that it does not know.
TEST_CASE("the scheduler's settings take effect") {
  caf::actor_system_config config;
  caf::actor_system system(actorpp::actors::use_sleeping_scheduler(config, 3));
  using Sharing = caf::scheduler::coordinator<caf::policy::work_sharing>;
  CHECK(dynamic_cast<Sharing*>(&system.scheduler()) != nullptr);
  CHECK(system.scheduler().num_workers() == 3);
}
