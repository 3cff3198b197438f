#include "store/published_names.hpp"

#include <fmt/format.h>

namespace actorpp {

std::vector<TensorHeading> published_tensors(const ParameterSpec& parameter) {
  const std::vector<std::string>& names = parameter.published_as;
  const std::vector<int64_t>& shape = parameter.whole_shape();
  if (names.empty()) return {{parameter.name, shape}};
  if (shape.size() < 3) return {{names.front(), shape}};
  std::vector<TensorHeading> tensors;
  for (int64_t expert = 0; expert < shape[0]; ++expert) {
    for (const std::string& name : names) {
      tensors.push_back(
          {fmt::format(fmt::runtime(name), expert), {shape[1] / std::ssize(names), shape[2]}});
    }
  }
  return tensors;
}

std::string language_model_name(const std::string& stored) {
  const std::string newer = "model.language_model.";
  const std::string older = "language_model.";
  if (stored.starts_with(newer)) return "model." + stored.substr(newer.size());
  return stored.starts_with(older) ? stored.substr(older.size()) : stored;
}

}  // namespace actorpp
