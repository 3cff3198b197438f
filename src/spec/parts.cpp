#include "spec/parts.hpp"

#include <fmt/format.h>

#include "actorpp/error.hpp"
#include "spec/architecture.hpp"

namespace actorpp {

std::optional<std::string> tensor_obstacle(const ModelSpec& whole, int tensor) {
  if (tensor == 1) return std::nullopt;
  if (!whole.architecture) {
    return "only the built-in families can be split among tensor workers; with other layers, "
           "use tensor = 1";
  }
  if (tensor <= whole.tensor_limit.count) return std::nullopt;
  return fmt::format("{0} tensor workers are more than the model's {1} {2}; use {1} or fewer",
                     tensor, whole.tensor_limit.count, whole.tensor_limit.things);
}

ModelSpec tensor_part(const ModelSpec& whole, int index, int tensor, int expert_index, int expert) {
  if (const auto obstacle = tensor_obstacle(whole, tensor)) throw InputError(*obstacle);
  ModelSpec part = whole;
  if (tensor == 1 && expert == 1) return part;
  part.expert_index = expert_index;
  part.expert_size = expert;
  part.tensor_index = index;
  part.tensor_size = tensor;
  declare_model(part);
  return part;
}

}  // namespace actorpp
