// Gives LibTorch's CUDA operators their values. Each call has two halves:
//
// 1. The real CUDA operator runs dry: all its host code, with its launches dropped. So the checks
//    of types, devices and layouts, the results' shapes and strides, and the allocations are real.
// 2. If it launched anything, a rule is queued on the same stream, over the same memory. It keeps
//    no tensor alive, just as a kernel does not.
#include <ATen/Context.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/ones.h>
#include <c10/core/InferenceMode.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/ScopeExit.h>

#include <cstring>

#include "device/threads.hpp"
#include "tests/emulator/emulator.hpp"
#include "tests/emulator/rules.hpp"

namespace emulator {
namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;

// Under --no-values a larger download is left unwritten, so that its pages are never touched.
constexpr size_t most_filled_bytes = size_t{4} << 20;

at::Tensor on_host(const at::Tensor& x) {
  if (!x.defined()) return x;
  // A CPU tensor here is a scalar or an index, which a launch takes by value.
  if (!x.is_cuda()) return x.unsafeGetTensorImpl()->is_wrapped_number() ? x : x.detach().clone();
  const auto options = at::TensorOptions(x.scalar_type());
  if (x.numel() == 0) return at::empty_strided(x.sizes(), x.strides(), options);
  at::Tensor view = at::from_blob(backing(x.const_data_ptr()), x.sizes(), x.strides(), options);
  // conj() only marks a tensor, and copy_'s kernel applies the mark.
  view._set_conj(x.is_conj());
  view._set_neg(x.is_neg());
  return view;
}

c10::IValue on_host(const c10::IValue& value) {
  if (value.isTensor()) return on_host(value.toTensor());
  if (value.isDevice()) return at::Device(at::kCPU);
  if (value.isGenerator()) return {};
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& each : value.toListRef()) list.push_back(on_host(each));
  return list;
}

/// Exact for rows of a matrix. For other views it may cover more than they do.
void note_access(std::vector<Access>& accesses, const at::Tensor& x, bool writes) {
  if (!x.defined() || !x.is_cuda() || x.numel() == 0) return;
  size_t last = 0;
  size_t rows = 1;
  size_t pitch = 0;
  for (int64_t axis = 0; axis < x.dim(); ++axis) {
    last += (x.size(axis) - 1) * x.stride(axis);
    if (x.size(axis) == 1 || static_cast<size_t>(x.stride(axis)) <= pitch) continue;
    rows = x.size(axis);
    pitch = x.stride(axis);
  }
  size_t width = last + 1 - (rows - 1) * pitch;
  if (width >= pitch) {
    width = last + 1;
    rows = 1;
  }
  accesses.push_back(
      {x.const_data_ptr(), width * x.itemsize(), writes, rows, pitch * x.itemsize()});
}

Tensors run_on_cpu(Rule rule, Call& call) {
  const c10::InferenceMode no_autograd;
  actorpp::use_threads_here(1);  // every stream is a thread
  return (rule != nullptr ? rule : as_on_cpu)(call);
}

void note_allocator_peaks() {
  for (int device = 0; device < visible_devices(); ++device) {
    const auto stats = allocator::getDeviceStats(static_cast<c10::DeviceIndex>(device));
    if (const int64_t peak = stats.allocated_bytes[0].peak; peak > 0)
      count_peak("peak_bytes", peak);
  }
}

/// Each allocation fills its block with NaN, or -1. So a read before any write shows, and a block
/// that is handed out while another stream still needs it is a race.
void watch_allocator() {
  at::globalContext().lazyInitDevice(at::kCUDA);
  allocator::attachAllocatorTraceTracker([](const auto& entry) {
    if (entry.action_ != entry.ALLOC || entry.size_ == 0) return;
    const void* address =
        reinterpret_cast<const void*>(entry.addr_);  // NOLINT(performance-no-int-to-ptr)
    Work work{"an allocation", {{address, entry.size_, true}}};
    if (computes_values()) {
      work.run = [address, size = entry.size_] { std::memset(backing(address), 0xff, size); };
    }
    enqueue(resolve(static_cast<cudaStream_t>(entry.stream_), entry.device_), std::move(work));
  });
  std::atexit(note_allocator_peaks);
}

class Emulation final : public c10::OperatorKernel {
 public:
  Emulation(const c10::OperatorHandle& op, std::string name)
      : real_(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA)),
        name_(std::move(name)),
        rule_(rule_for(name_)),
        draws_(op.hasTag(at::Tag::nondeterministic_seeded) || Call{op}.has("generator")) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    [[maybe_unused]] static const bool watching = (watch_allocator(), true);
    Operator* const outer = current_operator();
    if (outer != nullptr && outer->dry) return real_.callBoxed(op, keys, stack);

    const auto first = std::ssize(*stack) - std::ssize(op.schema().arguments());
    Call call{op, {stack->begin() + first, stack->end()}};
    if (draws_) read_generator(call);
    cudaStream_t stream = nullptr;
    Operator self{name_, /*dry=*/!composite_ && !copies_};
    if (self.dry) self.on_launch = [&](cudaStream_t used) { stream = used; };
    // A copy keeps its real memcpy and events. Between two GPUs its kernel lies between those.
    if (copies_) self.on_launch = [&](cudaStream_t used) { enqueue(used, work_for(call, {})); };
    try {
      current_operator() = &self;
      const auto restore = c10::make_scope_exit([&] { current_operator() = outer; });
      real_.callBoxed(op, keys, stack);
    } catch (const ReadsBack&) {
      stack->resize(first);
      return run_at_once(call, *stack);
    }
    if (stream != nullptr) {
      expect_on_device(call, device_of(stream));
      enqueue(stream, work_for(call, torch::jit::last(*stack, op.schema().returns().size())));
    }
    if (!computes_values()) read_as_ones(call, *stack);
  }

 private:
  static void read_generator(Call& call) {
    const Tensors tensors = tensors_in(call.arguments);
    const auto placed = std::ranges::find_if(
        tensors, [](const at::Tensor& x) { return x.defined() && x.is_cuda(); });
    const at::Device device = placed != tensors.end() ? placed->device() : at::Device(at::kCUDA);
    if (is_capturing(resolve(c10::cuda::getCurrentCUDAStream(device.index()), device.index()))) {
      if (call.has("dropout_p") && call["dropout_p"].toDouble() == 0) return;
      fail(call.op.schema().name() + " draws in a capture, which is not emulated");
    }
    const bool given = call.has("generator") && !call["generator"].isNone();
    const at::Generator generator =
        given ? call["generator"].toGenerator() : at::globalContext().defaultGenerator(device);
    call.seed = generator.current_seed();
    call.offset = generator.get_offset();
  }

  /// Not every operator checks this, and a kernel would fault on the address.
  void expect_on_device(const Call& call, int device) const {
    for (const at::Tensor& x : tensors_in(call.arguments)) {
      if (!x.defined() || x.numel() == 0) continue;
      const bool fine =
          x.is_cuda() ? x.device().index() == device : x.dim() == 0 || rule_ == nullptr;
      TORCH_CHECK(fine, name_, " runs on cuda:", device, ", but has an operand on ", x.device());
    }
  }

  Work work_for(const Call& call, c10::ArrayRef<c10::IValue> results) const {
    const c10::FunctionSchema& schema = call.op.schema();
    Work work{name_};
    for (size_t index = 0; index < call.arguments.size(); ++index) {
      const c10::AliasInfo* alias = schema.arguments()[index].alias_info();
      for (const at::Tensor& x : tensors_in(call.arguments[index])) {
        note_access(work.accesses, x, alias != nullptr && alias->isWrite());
      }
    }
    Tensors outputs;  // undefined where a result is an argument
    for (size_t index = 0; index < results.size(); ++index) {
      const bool fresh = schema.returns()[index].alias_info() == nullptr;
      for (const at::Tensor& x : tensors_in(results[index])) {
        outputs.push_back(fresh && x.defined() && x.is_cuda() ? x : at::Tensor());
        note_access(work.accesses, outputs.back(), true);
      }
    }
    if (!computes_values()) return work;

    for (at::Tensor& output : outputs) output = on_host(output);
    work.run = [rule = rule_, host = seen_on_host(call), outputs]() mutable {
      const Tensors values = run_on_cpu(rule, host);
      for (size_t index = 0; index < std::min(values.size(), outputs.size()); ++index) {
        const at::Tensor& output = outputs[index];
        // Some results are only workspaces, which one of the two devices leaves empty.
        if (!values[index].defined() || !output.defined() || values[index].numel() == 0 ||
            output.numel() == 0)
          continue;
        TORCH_CHECK(values[index].sizes() == output.sizes(), "result ", index, " has shape ",
                    output.sizes(), " on a GPU, but its rule gives ", values[index].sizes());
        output.copy_(values[index]);
      }
    };
    return work;
  }

  static Call seen_on_host(Call call) {
    for (c10::IValue& argument : call.arguments) argument = on_host(argument);
    return call;
  }

  /// For an operator such as nonzero, which waits for the device to learn its results' shapes.
  void run_at_once(const Call& call, c10::Stack& stack) const {
    TORCH_CHECK(computes_values(), name_, " reads values back, and --no-values has none");
    const at::Device device = tensors_in(call.arguments).front().device();
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device.index());
    Call host = seen_on_host(call);
    Work work = work_for(call, {});
    work.run = [&] { run_on_cpu(as_on_cpu, host); };
    enqueue(resolve(stream, device.index()), std::move(work));
    stream.synchronize();
    const auto& returns = call.op.schema().returns();
    for (size_t index = 0; index < returns.size(); ++index) {
      const c10::IValue& result = host.arguments.at(index);
      stack.push_back(returns[index].alias_info() != nullptr ? call.arguments.front()
                      : result.isTensor()                    ? result.toTensor().to(device)
                                                             : result);
    }
  }

  /// Under --no-values the host reads every number as 1, so a loss and a norm are finite.
  void read_as_ones(Call& call, c10::Stack& stack) const {
    if (name_ == "aten::_local_scalar_dense") {
      stack.back() = at::ones({}, call.tensor("self").scalar_type()).item();
    } else if (copies_ && call.tensor("self").is_cpu() &&
               call.tensor("self").nbytes() <= most_filled_bytes) {
      call.tensor("self").detach().fill_(1);
    }
  }

  c10::SafeKernelFunction real_;
  std::string name_;
  Rule rule_;
  bool draws_;
  bool copies_ = name_ == "aten::copy_";
  // These launch no kernel of their own, and need the values of their copies or inner operators.
  bool composite_ = name_ == "aten::_local_scalar_dense" || name_ == "aten::resize_" ||
                    name_.starts_with("aten::_scaled_dot_product_");
};

[[gnu::constructor]] void install() {
  struct Silence : c10::WarningHandler {  // about overriding a kernel
    void process(const c10::Warning& /*warning*/) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  // cuDNN is not emulated, so LibTorch's own kernels take its place.
  at::globalContext().setUserEnabledCuDNN(false);
  at::globalContext().setSDPUseCuDNN(false);

  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  static auto& handles = *new std::vector<c10::RegistrationHandleRAII>;
  for (const c10::OperatorName& id : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(id);
    const std::string name = c10::toString(id);
    // copy_ is registered for all back ends at once, and picks its kernel by itself.
    const bool has_kernel =
        op && (op->hasKernelForDispatchKey(c10::DispatchKey::CUDA) || name == "aten::copy_");
    if (!has_kernel || !name.starts_with("aten::")) continue;
    const std::string cudnn = "aten::_scaled_dot_product_cudnn_attention";
    auto kernel = name == cudnn ? c10::BoxedKernel::makeFromFunction<cudnn_attention>()
                  : name == cudnn + "_backward"
                      ? c10::BoxedKernel::makeFromFunction<cudnn_attention_backward>()
                      : c10::BoxedKernel::makeFromFunctor(std::make_unique<Emulation>(*op, name));
    handles.push_back(dispatcher.registerImpl(
        id, c10::DispatchKey::CUDA, c10::KernelFunction::makeFromBoxedKernel(std::move(kernel)),
        std::nullopt, nullptr, "emulated GPU"));
  }
}

}  // namespace
}  // namespace emulator
