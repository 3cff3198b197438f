#include "actorpp/runtime.hpp"

#include <sstream>

#include "cli/session.hpp"
#include "python/interrupts.hpp"
#include "python/records.hpp"

namespace actorpp::python {
namespace {

/// Hands what is written to a function, at each flush.
class Console final : public std::stringbuf {
 public:
  explicit Console(std::function<void(const py::bytes&)> write) : write_(std::move(write)) {}

  std::ostream stream{this};

 private:
  int sync() override {
    const py::gil_scoped_acquire gil;
    write_(py::bytes(str()));
    str("");
    return 0;
  }

  std::function<void(const py::bytes&)> write_;
};

struct StopFlag {
  std::atomic<bool> set = false;
  DeferredInterrupt interrupt;
};

/// Python closes it before it lets go of it, which must be done without the GIL.
struct OpenRuntime {
  Runtime& get() {
    if (!runtime) throw InputError("this Runtime has been closed; make another");
    return *runtime;
  }

  std::shared_ptr<Console> console;
  std::optional<Runtime> runtime;
};

Model model_of(const py::object& given) {
  Model model;
  std::vector<py::object> layers;
  std::tie(layers, model.loss, model.count, model.correct, model.tied, model.weights) =
      given.cast<std::tuple<decltype(layers), decltype(model.loss), decltype(model.count),
                            decltype(model.correct), decltype(model.tied), Batch>>();
  for (const py::object& layer : layers) model.layers.push_back(layer_of(layer));
  return model;
}

void open_runtime(OpenRuntime& open, const Topology& topology, const py::object& own_model,
                  const DataSource& train, const DataSource& eval, std::optional<int> ranks,
                  const py::kwargs& given) {
  RuntimeOptions options;
  const auto read = [&]<class Field>(const char* name, Field& field) {
    field = given[name].cast<Field>();
  };
  read("optimizer", options.optimizer);
  read("objective", options.objective);
  read("rebalancer", options.rebalancer);
  read("inference", options.inference);
  read("allow_changes", options.allow_changes);
  read("overwrite", options.overwrite);
  read("console_is_terminal", options.console_is_terminal);
  read("on_warning", options.on_warning);
  read("on_lost_rank", options.on_lost_rank);
  if (!given["console"].is_none()) {
    open.console =
        std::make_shared<Console>(given["console"].cast<std::function<void(const py::bytes&)>>());
    options.console = &open.console->stream;
  }
  std::optional<Model> model;
  if (!own_model.is_none()) model = model_of(own_model);

  cli::set_gpu_environment();
  const py::gil_scoped_release released;
  if (model) {
    open.runtime.emplace(topology, std::move(*model), Data{train, eval}, communicator_of(ranks),
                         std::move(options));
  } else {
    open.runtime.emplace(topology, communicator_of(ranks), std::move(options));
  }
}

void bind_inputs(py::module_& module) {
  py::class_<Topology>(module, "Topology", py::module_local())
      .def_static("load", &Topology::load)
      .def_static("parse", &Topology::parse)
      .def_static("for_inference", commands::inference_topology)
      .def("to_toml", &Topology::to_toml)
      .def("refuse", &Topology::refuse)
      .def_readonly("origins", &Topology::origins);
  py::class_<DataSource>(module, "DataSource", py::module_local())
      .def(py::init<>())
      .def(py::init<Batch>())
      .def(py::init<int64_t, DataSource::Read, std::string>());
  py::class_<StopFlag>(module, "StopFlag", py::module_local())
      .def(py::init<>())
      .def("set", [](StopFlag& stop) { stop.set = true; })
      .def("defer_interrupt",
           [](StopFlag& stop, const std::vector<int>& signals, bool second_exits) {
             stop.interrupt.begin(signals, stop.set, second_exits);
           })
      .def("end_deferring", [](StopFlag& stop) { return stop.interrupt.end(); });
}

}  // namespace

void bind_runtime(py::module_& module) {
  bind_inputs(module);
  py::class_<OpenRuntime> runtime(module, "Runtime", py::module_local());
  runtime.def(py::init<>()).def("open", open_runtime);
  const auto def = [&](const char* name, auto call) { runtime.def(name, call, WithoutGil()); };
  const auto forward = [&]<class Result, class... Arguments>(
                           const char* name, Result (Runtime::*method)(Arguments...)) {
    def(name, [method](OpenRuntime& open, Arguments... arguments) {
      return (open.get().*method)(std::forward<Arguments>(arguments)...);
    });
  };
  def("close", [](OpenRuntime& open) { open.runtime.reset(); });
  def("train", [](OpenRuntime& open, StopFlag& stop) { return open.get().train(stop.set); });
  forward("step", py::overload_cast<>(&Runtime::step));
  forward("step", py::overload_cast<const Batch&>(&Runtime::step));
  forward("backward", py::overload_cast<>(&Runtime::backward));
  forward("backward", py::overload_cast<const Batch&>(&Runtime::backward));
  forward("evaluate", py::overload_cast<>(&Runtime::evaluate));
  forward("evaluate", py::overload_cast<const Batch&>(&Runtime::evaluate));
  forward("generate", py::overload_cast<const std::string&, const Sampling&>(&Runtime::generate));
  forward("generate",
          py::overload_cast<const std::vector<int64_t>&, const Sampling&>(&Runtime::generate));
  forward("chat", &Runtime::chat);
  forward("update", &Runtime::update);
  forward("finish", &Runtime::finish);
  forward("save", &Runtime::save);
  forward("parameter", &Runtime::parameter);
  forward("gradient", &Runtime::gradient);
  forward("set_learning_rate", &Runtime::set_learning_rate);
  forward("on_event", &Runtime::on_event);
  forward("on_prediction", &Runtime::on_prediction);
  forward("on_token", &Runtime::on_token);
  forward("on_text", &Runtime::on_text);
  runtime.def("parameter_names", [](OpenRuntime& open) { return open.get().parameter_names(); })
      .def("buffer_names", [](OpenRuntime& open) { return open.get().buffer_names(); })
      .def("steps_taken", [](OpenRuntime& open) { return open.get().steps_taken(); })
      .def("topology", [](OpenRuntime& open) { return open.get().topology(); })
      .def("rank", [](OpenRuntime& open) { return open.get().rank(); })
      .def("ranks", [](OpenRuntime& open) { return open.get().ranks(); });
}

}  // namespace actorpp::python
