#pragma once

#include <optional>
#include <string>
#include <vector>

namespace actorpp::dsl {

/// A key of a TOML file that has no tables. At most one of its values is set.
struct FlatKey {
  std::string name;
  std::string origin;  // "a.toml:12"
  std::optional<double> number;
  std::optional<bool> flag;
  std::optional<std::string> text;
};

/// Throws InputError for bad syntax.
std::vector<FlatKey> read_flat_file(const std::string& file);

}  // namespace actorpp::dsl
