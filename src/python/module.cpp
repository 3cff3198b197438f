#include "cli/commands.hpp"
#include "python/records.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): the macro's names
PYBIND11_MODULE(_core, module) {
  using namespace actorpp;
  using namespace actorpp::python;
  bind_errors();
  bind_commands(module);
  bind_ranks(module);
  bind_runtime(module);
  bind_schedules(module);
  bind_transformers(module);
  module.def("versions", versions);
  module.def("use_pooled_allocator", use_pooled_allocator);
  module.def("run_command_line", cli::run_command_line, WithoutGil());
}
