#include "dsl/flat_file.hpp"

#include <fmt/format.h>
#include <toml++/toml.h>

#include "actorpp/error.hpp"

namespace actorpp::dsl {

std::vector<FlatKey> read_flat_file(const std::string& file) {
  const auto origin = [&](const toml::source_region& source) {
    return fmt::format("{}:{}", file, source.begin.line);
  };
  toml::table table;
  try {
    table = toml::parse_file(file);
  } catch (const toml::parse_error& error) {
    throw InputError(fmt::format("{}: {}", origin(error.source()), error.description()));
  }
  std::vector<FlatKey> keys;
  for (const auto& [key, value] : table) {
    keys.push_back({std::string(key.str()), origin(value.source()), value.value<double>(),
                    value.value_exact<bool>(), value.value_exact<std::string>()});
  }
  return keys;
}

}  // namespace actorpp::dsl
