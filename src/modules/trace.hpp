#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "actorpp/model.hpp"
#include "nn/layer.hpp"

namespace actorpp::modules {

/// The prefix of a user's values between layers, so that no name clashes with the engine's.
inline constexpr std::string_view user_prefix = "user.";

using Names = std::set<std::string, std::less<>>;

/// A Backward that calls `function(gradients, deferred)`.
template <class Function>
std::unique_ptr<Backward> make_backward(Function function) {
  struct Adapter final : Backward {
    explicit Adapter(Function given) : call(std::move(given)) {}
    Values run(const Values& gradients, WeightWork* deferred) override {
      return call(gradients, deferred);
    }
    Function call;
  };
  return std::make_unique<Adapter>(std::move(function));
}

struct TrainedTensor {
  at::Tensor parameter;
  std::function<void(const at::Tensor& gradient)> accumulate;
};

/// A user's function on values, run under LibTorch's autograd as a graph of its own.
struct Traced {
  std::string title;  // for errors
  Layer::Forward forward;
  std::vector<TrainedTensor> trained;
  /// Its parameters and buffers, which decide the device. They change or lose their memory between
  /// actions, so no output may be a view of one.
  std::vector<at::Tensor> state;
  /// False if `state` may lose its memory or change its values between a microbatch's B and its W.
  bool state_lasts = true;
  at::ScalarType activation_type = at::kFloat;  // with 16 bits, the forward runs under autocast
  /// The inputs that training changes in place, and so gets copies of. Unknown: all of them.
  std::optional<Names> overwritten;

  /// Adds the inputs that were changed in place to `seen_overwritten`. Throws RunError.
  ForwardResult run(const Values& inputs, Mode mode, Names* seen_overwritten = nullptr) const;
};

}  // namespace actorpp::modules
