#include "modules/seeded_draws.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <mutex>
#include <utility>
#include <vector>

#include "actorpp/error.hpp"

namespace actorpp::modules {
namespace {

// LibTorch leaves this key to other libraries. Only threads that include it ever meet our kernels.
constexpr c10::DispatchKey interception_key = c10::DispatchKey::DeferredInit;

thread_local SeededDraws* innermost = nullptr;
thread_local bool in_backward = false;

std::optional<int> generator_argument(const c10::OperatorHandle& op) {
  return op.schema().argumentIndexWithName("generator");
}

/// Attention counts as a random operation even without dropout, and a caller's own generator is
/// the caller's to replay.
bool needs_stream(const c10::OperatorHandle& op, c10::Stack::const_iterator arguments) {
  if (const auto index = generator_argument(op)) return arguments[*index].isNone();
  for (const char* name : {"dropout_p", "dropout"}) {
    const auto index = op.schema().argumentIndexWithName(name);
    if (index && arguments[*index].isDouble()) return arguments[*index].toDouble() > 0;
  }
  return true;
}

/// A GPU's fused dropout and attention take no generator, so they borrow the device's own. They
/// only queue their work, which keeps the lock short.
void with_seeded_device(at::Device device, uint64_t seed, const std::function<void()>& call) {
  static std::recursive_mutex mutex;
  const std::scoped_lock lock(mutex);
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const at::Tensor state = generator.get_state();
  const auto restore = c10::make_scope_exit([&] { generator.set_state(state); });
  generator.set_current_seed(seed);
  call();
}

/// On the CPU every draw ends in an operation on a tensor that takes a generator.
void draw(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const auto proceed = [&] {
    op.redispatchBoxed(
        keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, interception_key), stack);
  };
  const auto arguments = stack->end() - std::ssize(op.schema().arguments());
  const auto tensor = std::find_if(arguments, stack->end(), std::mem_fn(&c10::IValue::isTensor));
  // Only a repeated forward records a graph within a backward.
  if (in_backward && c10::GradMode::is_enabled() && needs_stream(op, arguments)) {
    throw RunError(
        "torch.utils.checkpoint would draw other random numbers than the forward did; remove it, "
        "and set pipeline.recompute = true");
  }
  if (innermost == nullptr || tensor == stack->end()) return proceed();
  if (const at::Device device = tensor->toTensor().device(); device.is_cuda()) {
    const uint64_t seed = innermost->generator().get<at::CPUGeneratorImpl>()->random64();
    return with_seeded_device(device, seed, proceed);
  }
  if (const auto index = generator_argument(op); index && arguments[*index].isNone()) {
    arguments[*index] = innermost->generator();
  }
  proceed();
}

c10::DispatchKey registered_key() {
  // Never destroyed, since the dispatcher may be gone by then.
  [[maybe_unused]] static const auto* const registrations = [] {
    auto* handles = new std::vector<c10::RegistrationHandleRAII>;
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    handles->push_back(dispatcher.registerFallback(
        interception_key, c10::KernelFunction::makeFallthrough(), "actorpp"));
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto op = dispatcher.findSchema(name);
      if (!op || !(op->hasTag(at::Tag::nondeterministic_seeded) || generator_argument(*op)))
        continue;
      handles->push_back(dispatcher.registerImpl(
          name, interception_key, c10::KernelFunction::makeFromBoxedFunction<&draw>(), std::nullopt,
          nullptr, "actorpp"));
    }
    return handles;
  }();
  return interception_key;
}

}  // namespace

SeededDraws::SeededDraws(uint64_t key)
    : key_(key), outer_(innermost), intercept_(registered_key()) {
  innermost = this;
}

SeededDraws::~SeededDraws() { innermost = outer_; }

RefusedRedraws::RefusedRedraws()
    : outer_(std::exchange(in_backward, true)), intercept_(registered_key()) {}

RefusedRedraws::~RefusedRedraws() { in_backward = outer_; }

at::Generator& SeededDraws::generator() {
  if (!generator_.defined()) generator_ = at::detail::createCPUGenerator(key_);
  return generator_;
}

}  // namespace actorpp::modules
