#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "actorpp/model.hpp"

namespace actorpp::modules {

/// A module's own handle on a parameter or buffer.
struct ModuleTensor {
  std::vector<std::string> names;  // "LAYER.NAME"; several if it is registered more than once
  at::Tensor tensor;
  bool buffer = false;
  /// In a 16-bit run too. Norms need that of their weights, since their statistics are fp32, and so
  /// may their inputs be. It holds for buffers, vectors and scalars, and any LayerNorm's weights.
  bool stays_fp32 = false;
};

/// One instance of a user's layer, and all that we need of torch::nn.
class MadeLayer {
 public:
  /// The same name and seed give the same weights. Throws InputError.
  MadeLayer(const Layer& layer, uint64_t seed) : MadeLayer(layer, seed, layer.name() + ".") {}
  MadeLayer(const Layer& layer, uint64_t seed, const std::string& prefix);

  bool has_torch_module() const { return instance_.module != nullptr; }

  const Layer::Forward& forward() const { return instance_.forward; }
  /// Those that have elements.
  const std::vector<ModuleTensor>& tensors() const { return tensors_; }
  /// Training leaves each submodule in the mode that it was made in.
  void set_training(bool training);

 private:
  Layer::Instance instance_;
  std::vector<ModuleTensor> tensors_;
  std::vector<std::pair<torch::nn::Module*, bool>> modes_;
  bool training_ = true;
};

}  // namespace actorpp::modules
