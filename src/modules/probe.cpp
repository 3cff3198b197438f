// Without it, record_function.h asserts on a flag that a released LibTorch never sets.
#ifndef NDEBUG
#define NDEBUG
#endif

#include "modules/probe.hpp"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <map>
#include <string_view>

namespace actorpp::modules {
namespace {

struct Census {
  double flops = 0;
  /// A weak pointer keeps the address from being used again.
  std::map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
};
thread_local Census* census = nullptr;

/// The multiplications in an operation, for each element of its result and besides.
struct Products final : at::ObserverContext {
  int64_t for_each_element = 0;
  int64_t besides = 0;
};

std::unique_ptr<at::ObserverContext> begin_operation(const at::RecordFunction& call) {
  auto products = std::make_unique<Products>();
  const std::string_view name = call.name();
  const auto tensor = [&](size_t index) { return call.inputs()[index].toTensor(); };
  if (name == "aten::mm" || name == "aten::bmm") {
    products->for_each_element = tensor(0).size(-1);
  } else if (name == "aten::addmm" || name == "aten::baddbmm") {
    products->for_each_element = tensor(1).size(-1);
  } else if (name == "aten::_scaled_dot_product_flash_attention_for_cpu") {
    products->for_each_element = 2 * tensor(1).size(-2);
  } else if (name == "aten::convolution") {
    const int64_t filter = tensor(1).numel() / tensor(1).size(0);
    const bool transposed = call.inputs()[6].toBool();
    products->for_each_element = transposed ? 0 : filter;
    products->besides = transposed ? filter * tensor(0).numel() : 0;
  }
  return products;
}

void end_operation(const at::RecordFunction& call, at::ObserverContext* context) {
  Products& products = dynamic_cast<Products&>(*context);
  for (const c10::IValue& output : call.outputs()) {
    if (!output.isTensor() || !output.toTensor().has_storage()) continue;
    const at::Tensor& tensor = output.toTensor();
    census->flops += 2.0 * std::exchange(products.for_each_element, 0) * tensor.numel();
    census->storages.emplace(tensor.storage().unsafeGetStorageImpl(),
                             tensor.storage().getWeakStorageImpl());
  }
  census->flops += 2.0 * products.besides;
}

}  // namespace

LayerLoad probe_load(const std::function<const ForwardResult&()>& forward,
                     const std::vector<at::Tensor>& existing, int64_t samples) {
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
  const ForwardResult& result = forward();

  LayerLoad load{.forward_flops = counted.flops / static_cast<double>(samples)};
  for (const Value& output : result.outputs) load.output_bytes += output.tensor.nbytes();
  load.sent_bytes = load.output_bytes /= samples;
  if (!result.backward) return load;
  load.backward_input_flops = 2 * load.forward_flops;  // B finds the weights' gradients too
  for (const at::Tensor& tensor : existing) {
    counted.storages.erase(tensor.storage().unsafeGetStorageImpl());
  }
  for (const auto& [address, storage] : counted.storages) {
    if (const auto alive = storage.lock()) load.saved_bytes += alive->nbytes();
  }
  load.saved_bytes /= samples;
  return load;
}

}  // namespace actorpp::modules
