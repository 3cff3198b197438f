#include "modules/trace.hpp"

#include <c10/core/GradMode.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <span>
#include <utility>

#include "actorpp/error.hpp"
#include "device/failure.hpp"
#include "modules/autocast.hpp"
#include "modules/differentiate.hpp"
#include "modules/own_kernels.hpp"
#include "modules/split_backward.hpp"

namespace actorpp::modules {
namespace {

using torch::autograd::impl::gradient_edge;

/// Where values are in autograd's graph. Unlike an output itself, its edge holds no memory.
struct NamedEdges {
  std::vector<std::string> names;
  Edges edges;

  void add(const std::string& name, const at::Tensor& tensor) {
    names.push_back(name);
    edges.push_back(gradient_edge(tensor));
  }
};

void accumulate(const Traced& traced, std::span<const at::Tensor> gradients) {
  for (size_t index = 0; index < gradients.size(); ++index) {
    if (gradients[index].defined()) traced.trained[index].accumulate(gradients[index]);
  }
}

/// Returns the gradients of `inputs`, and accumulates or defers those of the parameters.
Values run_backward(const Traced& traced, const NamedEdges& inputs, const NamedEdges& outputs,
                    const Values& gradients, WeightWork* deferred) {
  Seeds seeds;
  for (size_t index = 0; index < outputs.names.size(); ++index) {
    const Value* gradient = gradients.find(outputs.names[index]);
    if (gradient != nullptr) seeds.add(outputs.edges[index], gradient->tensor);
  }
  Edges parameters;
  for (const TrainedTensor& each : traced.trained)
    parameters.push_back(gradient_edge(each.parameter));

  std::vector<at::Tensor> found;
  if (deferred == nullptr || parameters.empty()) {
    Edges leaves = inputs.edges;
    leaves.insert(leaves.end(), parameters.begin(), parameters.end());
    found = differentiate(std::move(seeds), leaves);
    accumulate(traced, std::span(found).subspan(inputs.edges.size()));
  } else {
    SplitBackward split =
        split_backward(std::move(seeds), inputs.edges, parameters,
                       traced.state_lasts ? std::vector<at::Tensor>() : traced.state);
    found = std::move(split.input_gradients);
    deferred->emplace_back([&traced, weight_pass = std::move(split.parameter_gradients)] {
      accumulate(traced, weight_pass());
    });
  }
  Values result;
  for (size_t index = 0; index < inputs.names.size(); ++index) {
    if (found[index].defined()) result.set(inputs.names[index], found[index].contiguous());
  }
  return result;
}

void call(const Traced& traced, Values& values) {
  std::vector<std::string> names;
  for (const Value& value : values) names.push_back(value.name);
  const OwnKernels kernels;
  std::optional<Autocast> autocast;
  if (traced.activation_type != at::kFloat) autocast.emplace(traced.activation_type);
  try {
    traced.forward(values);
  } catch (const std::out_of_range& error) {
    throw RunError(fmt::format("{}: {}; it was given {}", traced.title, error.what(),
                               names.empty() ? "none" : fmt::to_string(fmt::join(names, ", "))));
  } catch (const std::exception& error) {
    throw RunError(fmt::format("{}: {}", traced.title, text_of(error)));
  }
}

/// Contiguous, as a transport would make it, so that no bit depends on the stage boundaries.
at::Tensor handed_on(const Traced& traced, const at::Tensor& output) {
  const at::Tensor plain = output.variable_data();
  const bool borrowed = std::ranges::any_of(
      traced.state, [&](const at::Tensor& tensor) { return tensor.is_alias_of(plain); });
  return borrowed ? plain.clone(at::MemoryFormat::Contiguous) : plain.contiguous();
}

}  // namespace

ForwardResult Traced::run(const Values& inputs, Mode mode, Names* seen_overwritten) const {
  const bool training = mode == Mode::Train;
  const c10::AutoGradMode grad_mode(training);
  const auto gets_copy = [&](std::string_view name) {
    return !training || !overwritten || overwritten->contains(name);
  };

  ForwardResult result;
  NamedEdges leaves;
  Values values;
  for (const Value& input : inputs) {
    if (!input.name.starts_with(user_prefix)) {
      result.outputs.set(input.name, input.tensor);
      continue;
    }
    const std::string name = input.name.substr(user_prefix.size());
    at::Tensor tensor = input.tensor;
    if (!state.empty() && tensor.dim() > 0) tensor = tensor.to(state.front().device());
    tensor = tensor.variable_data();  // with a version counter of its own
    if (input.carries_gradient) leaves.add(input.name, tensor.requires_grad_());
    values.set(name, gets_copy(name) ? tensor.clone() : tensor);
  }

  std::vector<std::pair<Value, int64_t>> versions;
  for (const Value& value : values) versions.emplace_back(value, value.tensor._version());
  call(*this, values);
  for (const auto& [value, version] : versions) {
    if (value.tensor._version() == version) continue;
    if (seen_overwritten != nullptr) seen_overwritten->insert(value.name);
    if (gets_copy(value.name)) continue;
    throw RunError(fmt::format(
        "{}: changed \"{}\" in place, which it did not do to the first samples; clone it first",
        title, value.name));
  }

  NamedEdges roots;
  for (const Value& value : values) {
    if (!value.tensor.defined()) {
      throw RunError(fmt::format("{}: set \"{}\" to an undefined tensor", title, value.name));
    }
    const std::string name = std::string(user_prefix) + value.name;
    const bool differentiable = training && value.tensor.requires_grad();
    if (differentiable) roots.add(name, value.tensor);
    result.outputs.set(name, handed_on(*this, value.tensor), differentiable);
  }
  if (!roots.edges.empty()) {
    result.backward = make_backward(
        std::bind_front(run_backward, std::cref(*this), std::move(leaves), std::move(roots)));
  }
  return result;
}

}  // namespace actorpp::modules
