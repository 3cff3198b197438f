#pragma once

#include <toml++/toml.h>

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace actorpp::dsl {

/// A topology's TOML with every --set applied, before any key has a meaning.
class Document {
 public:
  /// Throws InputError for bad syntax.
  Document(std::string_view text, const std::filesystem::path& file,
           const std::vector<std::string>& overrides);

  const toml::table& root() const { return root_; }

  /// "a.toml:12" or "--set".
  std::string origin(const toml::node& node) const;

  /// What a relative path in `node` is relative to.
  std::filesystem::path folder(const toml::node& node) const;

  /// The VALUE of the --set that gave `key`, or null.
  const std::string* typed(const std::string& key) const;

 private:
  void apply(const std::string& assignment);
  void drop_from_file(std::string_view table, std::string_view key);

  std::filesystem::path file_;
  toml::table root_;
  std::map<std::string, std::string> typed_;
};

/// Throws InputError for a file that is missing, unreadable or too large.
std::string read_topology_file(const std::filesystem::path& file);

}  // namespace actorpp::dsl
