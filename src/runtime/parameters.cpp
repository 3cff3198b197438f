// Reading parameters and gradients by name.
#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "comm/payload.hpp"
#include "dsl/nearest.hpp"
#include "nn/weights.hpp"
#include "protocol/callers.hpp"
#include "runtime/state.hpp"
#include "store/shards.hpp"

namespace actorpp {
namespace {

using Kind = protocol::Request::Kind;

struct Found {
  const BucketSpec* bucket = nullptr;
  const ParameterSpec* parameter = nullptr;
};

Found find_parameter(const ModelSpec& model, const std::string& name) {
  Found by_alias;
  for (const BucketSpec& bucket : model.buckets) {
    if (bucket.keeps_maxima()) continue;
    for (const ParameterSpec& parameter : bucket.tensors()) {
      if (parameter.name == name) return {&bucket, &parameter};
      if (std::ranges::count(parameter.aliases, name) > 0) by_alias = {&bucket, &parameter};
    }
  }
  return by_alias;
}

std::vector<std::string> names_in(const ModelSpec& model, bool buffers = false) {
  std::vector<std::string> names;
  for (const BucketSpec& bucket : model.buckets) {
    if (buffers && bucket.keeps_maxima()) continue;
    for (const auto& tensor : buffers ? bucket.buffers : bucket.parameters)
      names.push_back(tensor.name);
  }
  return names;
}

/// The workers give parts of their buckets' buffers, and those of one tensor worker make a whole
/// one.
at::Tensor dequantized(const Placement& placement, const ParameterSpec& parameter,
                       const Job::Answer& answer) {
  std::map<const ModelSpec*, at::Tensor> buffers;
  for (const auto& [worker, slices] : answer.local_shards) {
    // Only experts differ along their axis, which ZeRO shards the rest over.
    const bool of_experts = find_parameter(placement.model(), parameter.name).bucket->of_experts;
    const ModelSpec& part =
        placement.part_of(of_experts ? worker : worker % placement.layout().tensor);
    at::Tensor& words = buffers[&part];
    if (!words.defined())
      words =
          at::empty({find_parameter(part, parameter.name).bucket->stored_elements()}, at::kFloat);
    for (const Value& slice : tensors_of(slices).values) {
      words.narrow(0, std::stoll(slice.name), slice.tensor.numel()).copy_(slice.tensor);
    }
  }
  const at::Tensor whole = at::empty({parameter.elements()}, at::kFloat);
  for (const auto& [part, words] : buffers) {
    const auto [bucket, held] = find_parameter(*part, parameter.name);
    const at::Tensor values = at::empty({held->elements()}, at::kFloat);
    ops::dequantize_nf4(values, nn::nf4_values(*bucket, words, held->offset));
    scatter_into_whole({held, weight_slot, 0, values}, whole);
  }
  return whole.view(parameter.shape);
}

}  // namespace

at::Tensor Runtime::State::read(Kind kind, const std::string& name) {
  const std::string call_name = protocol::call_name(kind);
  const Placement& placement = *startup_.setup.placement;
  const auto [bucket, parameter] = find_parameter(placement.model(), name);
  if (parameter == nullptr) {
    const auto nearest = nearest_name(name, names_in(placement.model()));
    throw InputError(fmt::format("{}: the model has no \"{}\"{}; parameter_names() lists its own",
                                 call_name, name,
                                 nearest ? fmt::format(" (did you mean {}?)", *nearest) : ""));
  }
  if (kind == Kind::Gradient && (!bucket->trainable || bucket->is_statistics())) {
    throw InputError(fmt::format("{}: {} is not trained, so it has none", call_name, name));
  }
  const Job::Answer answer = call({.kind = kind, .name = parameter->name});
  if (parameter->quantized) return dequantized(placement, *parameter, answer);
  const at::Tensor whole = at::empty({parameter->elements()}, at::kFloat);
  int64_t elements = 0;
  for (const auto& [worker, slices] : answer.local_shards) {
    const Found held = find_parameter(placement.part_of(worker), parameter->name);
    for (const Value& slice : tensors_of(slices).values) {
      scatter_into_whole({held.parameter, weight_slot, std::stoll(slice.name), slice.tensor},
                         whole);
      elements += slice.tensor.numel();
    }
  }
  if (elements != whole.numel()) {
    throw RunError(fmt::format("{}: the workers have {} of the {} elements of {}", call_name,
                               elements, whole.numel(), name));
  }
  return whole.view(parameter->shape);
}

at::Tensor Runtime::parameter(const std::string& name) {
  return state_->read(Kind::Parameter, name);
}

at::Tensor Runtime::gradient(const std::string& name) { return state_->read(Kind::Gradient, name); }

std::vector<std::string> Runtime::parameter_names() const {
  return names_in(*state_->startup().model);
}

std::vector<std::string> Runtime::buffer_names() const {
  return names_in(*state_->startup().model, /*buffers=*/true);
}

}  // namespace actorpp
