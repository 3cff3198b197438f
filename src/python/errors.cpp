// Exceptions on their way between the two languages.
#include <torch/csrc/Exceptions.h>

#include "actorpp/front_end.hpp"
#include "python/binding.hpp"

namespace actorpp::python {
namespace {

py::module_ errors_module() { return py::module_::import("actorpp.errors"); }

/// A callback throws the first kind, and autograd the second, for a hook or a custom Function.
std::optional<std::string> describe_python_error(const std::exception& error) {
  const auto* from_call = dynamic_cast<const py::error_already_set*>(&error);
  const auto* from_autograd = dynamic_cast<const python_error*>(&error);
  if (from_call == nullptr && (from_autograd == nullptr || from_autograd->type == nullptr)) {
    return std::nullopt;
  }
  const py::gil_scoped_acquire gil;
  if (from_call == nullptr) {
    // Its value may still be a bare message, which fetching makes an exception.
    PyErr_Restore(Py_XNewRef(from_autograd->type), Py_XNewRef(from_autograd->value),
                  Py_XNewRef(from_autograd->traceback));
  }
  const py::error_already_set fetched = from_call != nullptr ? *from_call : py::error_already_set();
  const py::handle trace = fetched.trace();
  return errors_module()
      .attr("describe")(fetched.value(), trace ? trace : Py_None)
      .cast<std::string>();
}

void raise_as(const char* name, const std::exception& error) {
  // A file's name need not be UTF-8.
  const py::object raised =
      errors_module().attr("from_library")(name, py::bytes(error_text(error)));
  py::set_error(py::type::of(raised), raised);
}

}  // namespace

// The interpreter frees it at its end. A worker's thread may end too late to take the GIL for that.
void keep_thread_state() {
  if (PyGILState_GetThisThreadState() == nullptr) PyThreadState_New(PyInterpreterState_Main());
}

void throw_as_ours(const py::error_already_set& error) {
  const std::string text = error_text(error);
  const py::gil_scoped_acquire gil;
  if (error.matches(errors_module().attr("InputError"))) throw InputError(text);
  throw RunError(text);
}

void bind_errors() {
  describe_errors_with(describe_python_error);
  // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11's signature
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const InputError& error) {
      raise_as("InputError", error);
    } catch (const RunError& error) {
      raise_as("RunError", error);
    } catch (const c10::Error& error) {
      raise_as("RunError", error);
    }
  });
}

}  // namespace actorpp::python
