#pragma once

#include <sstream>
#include <string>
#include <tuple>
#include <vector>

#include "actorpp/actorpp.hpp"
#include "python/binding.hpp"

// The public structs cross by value. Each goes to Python as the dataclass of its name in the
// package, and comes from any object that has its fields.
namespace actorpp::python {

template <class Struct>
struct Record;

template <class Struct>
concept IsRecord = requires { Record<Struct>::name; };

template <IsRecord Struct>
const std::vector<std::string>& field_names() {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> found;
    std::istringstream list(Record<Struct>::names);
    for (std::string name; std::getline(list >> std::ws, name, ',');) found.push_back(name);
    return found;
  }();
  return names;
}

// The structured binding fails to compile once the struct has a field that is not listed.
#define ACTORPP_RECORD(Struct, ...)                    \
  template <>                                          \
  struct Record<Struct> {                              \
    static constexpr const char* name = #Struct;       \
    static constexpr const char* names = #__VA_ARGS__; \
    static auto fields(auto& record) {                 \
      auto& [__VA_ARGS__] = record;                    \
      return std::tie(__VA_ARGS__);                    \
    }                                                  \
  }

// NOLINTBEGIN(readability-identifier-naming): `from` is a keyword in Python
ACTORPP_RECORD(RebalanceEvent, step, from_, to, seconds);
// NOLINTEND(readability-identifier-naming)
ACTORPP_RECORD(LayerSeconds, layer, forward, backward_input, backward_weight);
ACTORPP_RECORD(HeldBytes, parameters, gradients, optimizer, offloaded);
ACTORPP_RECORD(OperatorSeconds, name, calls, seconds, flops, bytes);
ACTORPP_RECORD(ExpertLoad, layer, tokens);
ACTORPP_RECORD(WorkerProfile, compute_seconds, transfer_seconds, update_seconds, peak_memory_bytes,
               layers, spans, held, operators);
ACTORPP_RECORD(StartEvent, ranks, pids, stages, replicas, layers, tensor, sequence, expert);
ACTORPP_RECORD(ResumeEvent, step);
ACTORPP_RECORD(Metric, name, value);
ACTORPP_RECORD(StepEvent, step, loss, grad_norm, lr, tokens, input_tokens, seconds, skipped,
               workers, loss_scale, expert_load, balance_loss, metrics);
ACTORPP_RECORD(EvalEvent, step, loss, perplexity, accuracy, tokens, metrics);
ACTORPP_RECORD(Prediction, step, index, loss, labels, predictions);
ACTORPP_RECORD(CheckpointEvent, step, seconds);
ACTORPP_RECORD(EndEvent, step, interrupted, peak_memory_bytes, held, stopped_early);
ACTORPP_RECORD(Generation, text, token_ids);
ACTORPP_RECORD(Sampling, temperature, top_p, seed, max_new_tokens);
ACTORPP_RECORD(Versions, actorpp, libtorch, caf, mpi, nccl);

ACTORPP_RECORD(Action, kind, piece, microbatch);
ACTORPP_RECORD(Span, action, begin, end);
ACTORPP_RECORD(Schedule, name, chunks, stage_of_piece, actions, overlapped);
ACTORPP_RECORD(PieceCost, forward, backward_input, backward_weight, transfer, memory,
               memory_until_weight, forward_exchange, backward_exchange);
ACTORPP_RECORD(ScheduleRequest, stages, chunks, virtual_stages, costs, memory_limit, stage_of_piece,
               whole_share, barrier);
ACTORPP_RECORD(Timing, makespan, span, bubble, busy, peak_memory, spans, period);

ACTORPP_RECORD(Layer::NamedTensor, name, tensor, buffer, stays_fp32);
ACTORPP_RECORD(Optimizer, state, update);
ACTORPP_RECORD(Completions, log_probs, mask, reference);
ACTORPP_RECORD(Objective::Sums, loss, metrics);
ACTORPP_RECORD(Objective, sums, metrics, uses_reference, mean);

ACTORPP_RECORD(commands::TopologyOptions, file, overrides, ranks, hardware, memory, text);
ACTORPP_RECORD(commands::InitOptions, topology, model, data, config_only, force);
ACTORPP_RECORD(commands::CheckOptions, topology, config_only);
ACTORPP_RECORD(commands::DataOptions, topology, samples, eval);
ACTORPP_RECORD(commands::SimulateOptions, topology, schedule, stages, chunks, virtual_stages, costs,
               max_in_flight, trace, no_barrier);
ACTORPP_RECORD(commands::PlanOptions, topology, output);
ACTORPP_RECORD(commands::ExportOptions, checkpoint, out, merge_lora, dtype, base);

inline py::object package_class(const char* name) {
  return py::module_::import("actorpp").attr(name);
}

}  // namespace actorpp::python

// NOLINTBEGIN(readability-identifier-naming): pybind11's names
namespace pybind11::detail {

template <actorpp::python::IsRecord Struct>
struct type_caster<Struct> {
  using Record = actorpp::python::Record<Struct>;
  PYBIND11_TYPE_CASTER(Struct, const_name("object"));

  bool load(handle source, bool /*convert*/) {
    auto field_name = actorpp::python::field_names<Struct>().begin();
    const auto read = [&]<class Field>(Field& field) {
      const object given = source.attr(field_name->c_str());
      try {
        field = given.cast<Field>();
      } catch (const cast_error&) {
        throw actorpp::InputError(*field_name + ": " + actorpp::excerpt(std::string(repr(given))) +
                                  " has the wrong type");
      }
      ++field_name;
    };
    std::apply([&](auto&... fields) { (read(fields), ...); }, Record::fields(value));
    return true;
  }

  static handle cast(const Struct& record, return_value_policy /*policy*/, handle /*parent*/) {
    const dict named;
    auto field_name = actorpp::python::field_names<Struct>().begin();
    std::apply([&](const auto&... fields) { ((named[field_name++->c_str()] = fields), ...); },
               Record::fields(record));
    return actorpp::python::package_class(Record::name)(**named).release();
  }
};

/// As an IntEnum with the same numbers.
template <class Enum>
struct IntEnumCaster {
  PYBIND11_TYPE_CASTER(Enum, const_name("int"));
  bool load(handle source, bool /*convert*/) {
    value = static_cast<Enum>(source.cast<int>());
    return true;
  }
};
template <>
struct type_caster<actorpp::Objective::Mean> : IntEnumCaster<actorpp::Objective::Mean> {};
template <>
struct type_caster<actorpp::ActionKind> : IntEnumCaster<actorpp::ActionKind> {
  static handle cast(actorpp::ActionKind kind, return_value_policy /*policy*/, handle /*parent*/) {
    return actorpp::python::package_class("ActionKind")(static_cast<int>(kind)).release();
  }
};

template <>
struct type_caster<actorpp::Values> {
  PYBIND11_TYPE_CASTER(actorpp::Values, const_name("dict"));
  static handle cast(const actorpp::Values& values, return_value_policy /*policy*/,
                     handle /*parent*/) {
    dict named;
    for (const actorpp::Value& each : values) named[each.name.c_str()] = each.tensor;
    return named.release();
  }
};

template <>
struct type_caster<actorpp::ParameterUpdate> {
  PYBIND11_TYPE_CASTER(actorpp::ParameterUpdate, const_name("ParameterUpdate"));
  static handle cast(const actorpp::ParameterUpdate& part, return_value_policy /*policy*/,
                     handle /*parent*/) {
    const auto& [parameter, shape, weight, gradient, state, lr, number, weight_decay] = part;
    return actorpp::python::package_class("ParameterUpdate")(
               parameter, std::vector(shape.begin(), shape.end()), weight, gradient, state, lr,
               number, weight_decay)
        .release();
  }
};

}  // namespace pybind11::detail
// NOLINTEND(readability-identifier-naming)

namespace actorpp::python {

/// From a name and a function that makes instances. An instance's forward returns the new values.
inline Layer layer_of(py::handle layer) {
  using Made = std::tuple<std::vector<Layer::NamedTensor>, std::function<Batch(const Values&)>,
                          std::function<void(bool)>>;
  auto [name, make] = layer.cast<std::pair<std::string, std::function<Made()>>>();
  return Layer::from_instances(name, [make = std::move(make)] {
    auto [tensors, forward, set_training] = make();
    const auto replace = [forward = std::move(forward)](Values& values) {
      keep_thread_state();
      Batch outputs = forward(values);
      values = {};
      for (auto& [name, tensor] : outputs) values.set(name, std::move(tensor));
    };
    return Layer::Instance{nullptr, replace, std::move(tensors), std::move(set_training)};
  });
}

}  // namespace actorpp::python
