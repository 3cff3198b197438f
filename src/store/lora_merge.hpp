#pragma once

#include <memory>

#include "spec/model_spec.hpp"
#include "store/tensor_source.hpp"

namespace actorpp {

/// The weights of `adapted` with each adapter's product added in, as PEFT's `merge_and_unload`
/// gives them. Each is computed when it is read, on the base as it was rounded in training.
/// A tied head is read under its own name, since its
/// adapter does not touch the embedding. An adapted head is then multiplied by `head_scale`.
std::shared_ptr<const TensorSource> merge_adapters(const ModelSpec& adapted,
                                                   std::shared_ptr<const TensorSource> base,
                                                   std::shared_ptr<const TensorSource> adapters,
                                                   double head_scale = 1);

}  // namespace actorpp
