#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "spec/model_spec.hpp"
#include "store/tensor_source.hpp"

namespace actorpp::testing {

inline ModelSpec model_of(std::vector<ParameterSpec> parameters) {
  ModelSpec model;
  model.config_json = R"({"model_type": "llama", "torch_dtype": "bfloat16"})";
  model.buckets.push_back({.parameters = std::move(parameters)});
  return model;
}

/// Flat values that differ from element to element, and from `first` to `first`.
inline at::Tensor counting(const ParameterSpec& parameter, int first = 0) {
  return at::arange(first, first + parameter.elements(), at::kFloat);
}

inline at::Tensor read_whole(const TensorSource& source, const ParameterSpec& parameter,
                             std::string_view slot = weight_slot) {
  at::Tensor values = at::empty({parameter.elements()}, at::kFloat);
  source.read(parameter, slot, 0, values);
  return values;
}

using Names = std::set<std::string>;

inline Names names_in(const std::filesystem::path& folder) {
  Names names;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    names.insert(entry.path().filename().string());
  }
  return names;
}

inline bool mentions(const std::string& message, std::string_view words) {
  return message.find(words) != std::string::npos;
}

}  // namespace actorpp::testing
