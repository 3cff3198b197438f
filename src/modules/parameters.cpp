#include "modules/parameters.hpp"

#include <utility>

namespace actorpp::modules {

// The module's tensor keeps its own version counter, so new weights do not upset autograd.
void Parameters::add(const ModuleTensor& held, const nn::Weight& view) {
  if (!held.stays_fp32 || view.value.scalar_type() == at::kFloat) {
    held.tensor.set_data(view.value);
    return;
  }
  copies_.push_back({view.value.new_empty(view.value.sizes(), at::kFloat), view});
  held.tensor.set_data(copies_.back().values);
}

void Parameters::refresh() {
  for (Copy& copy : copies_) {
    const int64_t revision = *copy.source.revision;
    if (std::exchange(copy.revision, revision) != revision) copy.values.copy_(copy.source.value);
  }
}

}  // namespace actorpp::modules
