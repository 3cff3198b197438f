#include "engine/aten_observer.hpp"

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <map>

#include "device/operator_scope.hpp"

namespace actorpp {
namespace {

/// Views and allocations do no work. One that has to copy calls another operator for that.
bool is_free(const at::RecordFunction& call) {
  thread_local std::map<std::string, bool, std::less<>> known;
  const std::string_view name = call.name();
  if (const auto found = known.find(name); found != known.end()) return found->second;
  const auto schema = call.operator_schema();
  const c10::AliasInfo* alias =
      schema && !schema->returns().empty() ? schema->returns().front().alias_info() : nullptr;
  return known[std::string(name)] = !schema || (alias != nullptr && !alias->isWrite()) ||
                                    name.find("empty") != std::string_view::npos;
}

/// 0 for an operator that indexes, as it touches an unknown part of its tensors.
double tensor_bytes(std::string_view name, c10::ArrayRef<const c10::IValue> values) {
  for (const char* word : {"index", "embedding", "take", "gather", "scatter"}) {
    if (name.find(word) != std::string_view::npos) return 0;
  }
  double bytes = 0;
  const auto add = [&](const at::Tensor& x) {
    if (x.defined() && x.layout() == at::kStrided) bytes += static_cast<double>(x.nbytes());
  };
  for (const c10::IValue& value : values) {
    if (value.isTensor()) add(value.toTensor());
    if (value.isTensorList()) std::ranges::for_each(value.toTensorVector(), add);
  }
  return bytes;
}

/// Of a matrix product or a convolution, and else 0. A forward convolution's is for each element of
/// its result, unless it is transposed.
struct ProductFlops {
  double fixed = 0;
  double each_result = 0;
};

ProductFlops product_flops(std::string_view name, c10::ArrayRef<const c10::IValue> inputs) {
  const auto elements = [&](size_t index) {
    return static_cast<double>(inputs[index].toTensor().numel());
  };
  const auto product = [&](size_t left) {
    return 2 * elements(left) * inputs[left + 1].toTensor().size(-1);
  };
  const auto filter = [&](size_t weight) {
    return 2 * elements(weight) / inputs[weight].toTensor().size(0);
  };
  if (name == "aten::mm" || name == "aten::bmm") return {product(0)};
  if (name == "aten::addmm" || name == "aten::baddbmm") return {product(1)};
  if (name == "aten::convolution") {
    const bool transposed = inputs[6].toBool();
    return transposed ? ProductFlops{elements(0) * filter(1)} : ProductFlops{0, filter(1)};
  }
  if (name != "aten::convolution_backward") return {};
  const bool transposed = inputs[7].toBool();
  const c10::List<bool> wanted = inputs.back().toBoolList();
  return {elements(transposed ? 1 : 0) * filter(2) * (int{wanted.get(0)} + int{wanted.get(1)})};
}

struct AtenCall : at::ObserverContext {
  bool outermost = false;
  double flops_each_result = 0;
};

std::unique_ptr<at::ObserverContext> begin_aten(const at::RecordFunction& call) {
  // LibTorch hands its callbacks on to the threads of autograd and of parallel loops.
  if (operator_observer == nullptr || is_free(call)) return nullptr;
  auto context = std::make_unique<AtenCall>();
  OperatorObserver& observer = *operator_observer;
  context->outermost = !observer.within_operator();
  observer.begin(call.name(), 0, context->outermost ? tensor_bytes(call.name(), call.inputs()) : 0);
  const ProductFlops flops = product_flops(call.name(), call.inputs());
  observer.add_work(flops.fixed, 0);
  context->flops_each_result = flops.each_result;
  return context;
}

void end_aten(const at::RecordFunction& call, at::ObserverContext* given) {
  const auto* context = static_cast<AtenCall*>(given);
  if (context == nullptr) return;
  OperatorObserver& observer = *operator_observer;
  const std::vector<c10::IValue>& outputs = call.outputs();
  if (context->flops_each_result > 0 && !outputs.empty()) {
    observer.add_work(context->flops_each_result * outputs.front().toTensor().numel(), 0);
  }
  if (context->outermost) {
    observer.add_work(0, tensor_bytes(call.name(), c10::ArrayRef<const c10::IValue>(
                                                       outputs.data(), outputs.size())));
  }
  observer.end();
}

}  // namespace

std::shared_ptr<void> observe_aten() {
  const at::CallbackHandle handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(begin_aten, end_aten)
                                     .needsInputs(true)
                                     .needsOutputs(true)
                                     .scopes({at::RecordScope::FUNCTION}));
  return {nullptr, [handle](void*) { at::removeCallback(handle); }};
}

}  // namespace actorpp
