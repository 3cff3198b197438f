#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "actorpp/data.hpp"
#include "actorpp/values.hpp"

namespace torch::nn {
class Module;
}

namespace actorpp {

/// The unit that is placed on a stage, recomputed, sharded and moved. Its forward reads and sets
/// named values, which start as the batch's tensors. Those that it leaves alone are carried on.
///
/// `make` returns a new module each time, as a holder such as torch::nn::Linear or as a shared_ptr.
/// Every worker has its own, so `make` and `forward` are called on several threads at once.
class Layer {
 public:
  using Forward = std::function<void(Values&)>;
  struct NamedTensor {
    std::string name;
    at::Tensor tensor;
    bool buffer = false;
    bool stays_fp32 = false;  // in a 16-bit run, as buffers, vectors and scalars do in any case
  };
  struct Instance {
    std::shared_ptr<torch::nn::Module> module;  // null if the layer has none
    Forward forward;
    /// In place of `module`, for one of another language. No other instance may have these tensors.
    std::vector<NamedTensor> tensors = {};
    std::function<void(bool training)> set_training = {};
  };

  /// For a binding, which makes each instance itself.
  static Layer from_instances(std::string name, std::function<Instance()> make) {
    Layer layer(std::move(name), Forward());
    layer.make_ = std::move(make);
    return layer;
  }

  /// `forward(module, values)` gets what `make` returned.
  template <std::invocable Make, class Call>
  Layer(std::string name, Make make, Call forward)
      : name_(std::move(name)), make_([make = std::move(make), forward = std::move(forward)] {
          auto module = make();
          return Instance{pointer_to(module),
                          [module, forward](Values& values) mutable { forward(module, values); }};
        }) {}

  /// A module whose `forward` takes a tensor replaces the value "x". Any other takes `Values&`.
  template <std::invocable Make>
  Layer(std::string name, Make make)
      : Layer(std::move(name), std::move(make), [](auto& module, Values& values) {
          if constexpr (requires { module->forward(values.at("x")); }) {
            values.set("x", module->forward(values.at("x")));
          } else {
            module->forward(values);
          }
        }) {}

  /// A layer without a module.
  Layer(std::string name, Forward forward)
      : name_(std::move(name)),
        make_([forward = std::move(forward)] { return Instance{nullptr, forward}; }) {}

  const std::string& name() const { return name_; }
  Instance make() const { return make_(); }

 private:
  template <class Made>
  static std::shared_ptr<torch::nn::Module> pointer_to(const Made& made) {
    if constexpr (requires { made.ptr(); }) {
      return made.ptr();
    } else {
      return made;
    }
  }

  std::string name_;
  std::function<Instance()> make_;
};

/// A parameter or buffer is named "LAYER.NAME", with the NAME that its module gives it.
struct Model {
  std::vector<Layer> layers;
  /// From the last layer's values to a scalar: the mean over one microbatch.
  std::function<at::Tensor(const Values&)> loss;
  /// What `loss` is a mean over, such as the tokens that are not padding. Empty: the samples.
  std::function<int64_t(const Batch&)> count;
  /// How many of those the model gets right, for an evaluation's accuracy. It may be empty.
  std::function<at::Tensor(const Values&)> correct;
  /// From a parameter to the one whose weights it shares.
  std::map<std::string, std::string> tied;
  /// Initial parameters and buffers. The others start as `make` leaves them, from train.seed.
  std::map<std::string, at::Tensor> weights;
};

}  // namespace actorpp
