#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "modules/made_layer.hpp"
#include "nn/weights.hpp"

namespace actorpp::modules {

/// One worker's parameters of one layer. Each is a view of its bucket, or an fp32 copy of that
/// where the bucket has 16 bits and the module needs fp32.
class Parameters {
 public:
  void add(const ModuleTensor& held, const nn::Weight& view);
  /// Brings the copies up to date. The buckets' weights must be resident.
  void refresh();

 private:
  struct Copy {
    at::Tensor values;
    nn::Weight source;
    int64_t revision = -1;
  };
  std::vector<Copy> copies_;
};

}  // namespace actorpp::modules
