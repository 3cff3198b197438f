#include "actorpp/transformers_backend.hpp"
#include "python/records.hpp"

namespace actorpp::python {
namespace {

CausalLm causal_lm_of(const py::object& given) {
  CausalLm model;
  const auto read = []<class Field>(py::handle from, const char* name, Field& field) {
    field = from.attr(name).cast<Field>();
  };
  read(given, "config_json", model.config_json);
  read(given, "vocab_size", model.vocab_size);
  read(given, "max_positions", model.max_positions);
  read(given, "initialize", model.initialize);
  read(given, "open", model.open);
  read(given, "publish", model.publish);
  model.open = [open = std::move(model.open)](const auto& files, const Notify& notify) {
    try {
      return open(files, notify);
    } catch (const py::error_already_set& error) {
      throw_as_ours(error);
    }
  };
  for (const py::handle each : given.attr("parts")) {
    CausalLm::Part& part = model.parts.emplace_back(layer_of(each.attr("layer")));
    read(each, "writes_inputs", part.writes_inputs);
    read(each, "twin", part.twin);
    read(each, "forward_flops", part.forward_flops);
    read(each, "saved_bytes", part.saved_bytes);
    read(each, "output_bytes", part.output_bytes);
  }
  return model;
}

}  // namespace

void bind_transformers(py::module_& module) {
  use_transformers_backend([](const Topology& topology, const std::string& config_json) {
    try {
      const py::gil_scoped_acquire gil;
      return causal_lm_of(
          py::module_::import("actorpp._transformers").attr("describe")(topology, config_json));
    } catch (const py::error_already_set& error) {
      throw_as_ours(error);
    }
  });
  module.def("nearest_name", nearest_name);
}

}  // namespace actorpp::python
