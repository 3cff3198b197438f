#include "actorpp/commands.hpp"

#include <sstream>

#include "python/records.hpp"

namespace actorpp::python {
namespace {

/// It returns what the command prints, which is JSON where the command has that.
template <class Options>
auto printing(void (*command)(const Options&, const commands::Output&)) {
  return [command](const Options& options, const Notify& on_warning) {
    std::ostringstream text;
    {
      const py::gil_scoped_release released;
      command(options, {text, /*json=*/true, on_warning});
    }
    return py::bytes(text.str());
  };
}

}  // namespace

void bind_commands(py::module_& module) {
  module.def("init", printing(commands::init));
  module.def("check", printing(commands::check));
  module.def("show_data", printing(commands::show_data));
  module.def("simulate", printing(commands::simulate));
  module.def("plan", printing(commands::plan));
  module.def("export_weights", printing(commands::export_weights));
  module.def("write_report", commands::write_report, WithoutGil());
  module.def("checkpoint_step", commands::checkpoint_step);
  module.def("is_finished", commands::is_finished);
}

}  // namespace actorpp::python
