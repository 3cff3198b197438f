#include "spec/parts.hpp"

#include "actorpp/error.hpp"

namespace actorpp {

std::vector<ModelSpec> tensor_parts(const ModelSpec& whole, int tensor) {
  if (tensor > 1) throw InputError("this model cannot be split among tensor workers");
  return {whole};
}

}  // namespace actorpp
