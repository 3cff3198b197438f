#pragma once

#include <string>
#include <vector>

#include "spec/model_spec.hpp"
#include "store/safetensors.hpp"

namespace actorpp {

/// The tensors that hold a whole parameter, end to end, in the hub's checkpoints.
std::vector<TensorHeading> published_tensors(const ParameterSpec& parameter);

/// What a tensor of a multimodal checkpoint is called in its language model. Others keep their
/// name.
std::string language_model_name(const std::string& stored);

}  // namespace actorpp
