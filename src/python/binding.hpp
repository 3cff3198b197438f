#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>

#include "actorpp/runtime.hpp"

// actorpp._core. Whatever may wait for a worker releases the GIL, since workers run Python.
namespace actorpp::python {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_commands(py::module_& module);
void bind_errors();
void bind_ranks(py::module_& module);
void bind_runtime(py::module_& module);
void bind_schedules(py::module_& module);
void bind_transformers(py::module_& module);

/// Of a communicator's Fortran handle, as mpi4py gives it. Without one, this process alone.
Communicator communicator_of(std::optional<int> handle);

/// Gives this thread a lasting Python thread state. A hook in a backward leaves its exception
/// there, and pybind11's temporary state would lose that, or be freed twice as it is cleared.
void keep_thread_state();

/// Throws Python's InputError or RunError as the library's, and any other as a RunError.
[[noreturn]] void throw_as_ours(const py::error_already_set& error);

}  // namespace actorpp::python
