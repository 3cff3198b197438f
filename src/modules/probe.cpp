// Without it, record_function.h asserts on a flag that a released LibTorch never sets.
#ifndef NDEBUG
#define NDEBUG
#endif

#include "modules/probe.hpp"

#include <ATen/ops/zeros_like.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <map>
#include <string_view>
#include <utility>

namespace actorpp::modules {
namespace {

/// Each storage's bytes.
using Sizes = std::map<const c10::StorageImpl*, int64_t>;

struct Census {
  double flops = 0;
  bool in_product = false;  // autocast calls the operation again within itself
  /// A weak pointer keeps the address from being used again.
  std::map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> storages;

  Sizes alive() const {
    Sizes sizes;
    for (const auto& [address, storage] : storages) {
      if (const auto held = storage.lock()) sizes[address] = static_cast<int64_t>(held->nbytes());
    }
    return sizes;
  }
};
thread_local Census* census = nullptr;

/// The multiplications in an operation, for each element of its result and besides.
struct Products final : at::ObserverContext {
  int64_t for_each_element = 0;
  int64_t besides = 0;

  bool any() const { return for_each_element > 0 || besides > 0; }
};

std::unique_ptr<at::ObserverContext> begin_operation(const at::RecordFunction& call) {
  auto products = std::make_unique<Products>();
  if (census->in_product) return products;
  const std::string_view name = call.name();
  const auto tensor = [&](size_t index) { return call.inputs()[index].toTensor(); };
  if (name == "aten::mm" || name == "aten::bmm") {
    products->for_each_element = tensor(0).size(-1);
  } else if (name == "aten::addmm" || name == "aten::baddbmm") {
    products->for_each_element = tensor(1).size(-1);
  } else if (name == "aten::_scaled_dot_product_flash_attention_for_cpu") {
    products->for_each_element = 2 * tensor(1).size(-2);
  } else if (name == "aten::_scaled_dot_product_flash_attention_for_cpu_backward") {
    products->besides = 4 * tensor(2).size(-2) * tensor(0).numel();
  } else if (name == "aten::convolution") {
    const int64_t filter = tensor(1).numel() / tensor(1).size(0);
    const bool transposed = call.inputs()[6].toBool();
    products->for_each_element = transposed ? 0 : filter;
    products->besides = transposed ? filter * tensor(0).numel() : 0;
  } else if (name == "aten::convolution_backward") {
    const int64_t filter = tensor(2).numel() / tensor(2).size(0);
    const bool transposed = call.inputs()[7].toBool();
    const c10::List<bool> wanted = call.inputs()[10].toBoolList();
    const int gradients = (wanted.get(0) ? 1 : 0) + (wanted.get(1) ? 1 : 0);
    products->besides = gradients * filter * tensor(transposed ? 1 : 0).numel();
  }
  census->in_product = products->any();
  return products;
}

void end_operation(const at::RecordFunction& call, at::ObserverContext* context) {
  Products& products = dynamic_cast<Products&>(*context);
  if (products.any()) census->in_product = false;
  for (const c10::IValue& output : call.outputs()) {
    if (!output.isTensor() || !output.toTensor().has_storage()) continue;
    const at::Tensor& tensor = output.toTensor();
    census->flops += 2.0 * std::exchange(products.for_each_element, 0) * tensor.numel();
    census->storages.emplace(tensor.storage().unsafeGetStorageImpl(),
                             tensor.storage().getWeakStorageImpl());
  }
  census->flops += 2.0 * products.besides;
}

int64_t total_of(const Sizes& sizes) {
  int64_t bytes = 0;
  for (const auto& [address, size] : sizes) bytes += size;
  return bytes;
}

/// Returns the bytes that it removed.
int64_t remove_storage(Sizes& sizes, const at::Tensor& tensor) {
  if (!tensor.has_storage()) return 0;
  const auto removed = sizes.extract(tensor.storage().unsafeGetStorageImpl());
  return removed ? removed.mapped() : 0;
}

Values clones_of(const Values& values) {
  Values clones;
  for (const Value& value : values) {
    clones.set(value.name, value.tensor.clone(), value.carries_gradient);
  }
  return clones;
}

WeightWork run_input_pass(ForwardResult result) {
  Values gradients;
  for (const Value& output : result.outputs) {
    if (output.carries_gradient) gradients.set(output.name, at::zeros_like(output.tensor));
  }
  WeightWork work;
  result.backward->run(gradients, &work);
  return work;
}

/// Fills in the totals of B and W over all samples. `result` must be the last to hold its inputs.
void probe_backward(const ProbedLayer& layer, ForwardResult result, ProbeResult& probed) {
  WeightWork work = run_input_pass(std::move(result));
  const double input_flops = std::exchange(census->flops, 0);
  Sizes queued = census->alive();
  for (auto& each : work) std::exchange(each, nullptr)();
  probed.load.backward_input_flops = input_flops;
  probed.load.backward_weight_flops = census->flops;

  if (layer.weight_gradients != nullptr) {
    for (const at::Tensor& gradient : std::exchange(*layer.weight_gradients, {})) {
      probed.queued_gradient_bytes += remove_storage(queued, gradient);
    }
  }
  for (const auto& [address, size] : census->alive()) queued.erase(address);
  probed.load.queued_bytes = total_of(queued);
}

}  // namespace

ProbeResult probe_layer(const ProbedLayer& layer, const Values& inputs, int64_t samples) {
  Census counted;
  census = &counted;
  const at::CallbackHandle callback =
      at::addThreadLocalCallback(at::RecordFunctionCallback(begin_operation, end_operation)
                                     .scopes({at::RecordScope::FUNCTION})
                                     .needsInputs(true)
                                     .needsOutputs(true));
  const auto stop = c10::make_scope_exit([&] {
    at::removeCallback(callback);
    census = nullptr;
  });
  // The layer gets and gives clones, so that whatever outlives B is what W holds.
  Values given = clones_of(inputs);
  ForwardResult result = layer.forward(given);
  Sizes saved = counted.alive();
  for (const at::Tensor& tensor : layer.state) remove_storage(saved, tensor);
  for (const Value& input : std::exchange(given, {})) remove_storage(saved, input.tensor);

  ProbeResult probed{.outputs = clones_of(result.outputs),
                     .differentiable = result.backward != nullptr};
  LayerLoad& load = probed.load;
  load.forward_flops = std::exchange(counted.flops, 0);
  for (const Value& output : probed.outputs) load.output_bytes += output.tensor.nbytes();
  if (probed.differentiable) {
    load.saved_bytes = total_of(saved);
    try {
      probe_backward(layer, std::move(result), probed);
    } catch (const std::exception&) {
      // Here every output has a gradient, even one that the loss never uses and that has no
      // derivative. Training reports the error if it meets it too.
      load.backward_input_flops = 2 * load.forward_flops;
    }
  }
  for (double* flops :
       {&load.forward_flops, &load.backward_input_flops, &load.backward_weight_flops}) {
    *flops /= static_cast<double>(samples);
  }
  for (int64_t* bytes : {&load.saved_bytes, &load.queued_bytes, &load.output_bytes}) {
    *bytes /= samples;
  }
  load.sent_bytes = load.output_bytes;
  return probed;
}

}  // namespace actorpp::modules
