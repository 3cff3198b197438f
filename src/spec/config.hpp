#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>

#include "actorpp/topology.hpp"

namespace actorpp {

inline constexpr int64_t max_blocks = 8192;  // in a stack
inline constexpr int64_t max_width = int64_t{1} << 20;
inline constexpr int64_t max_table_rows = int64_t{1} << 24;

/// The JSON object in a file. Throws InputError.
nlohmann::json read_json_object(const std::filesystem::path& file);

/// config.json under [model.config]. A getter refuses a bad value, naming where it came from, and
/// makes its key a known one. Null counts as absent, and "a.b" is key b of table a.
class Config {
 public:
  /// Reads no file if `folder` is empty. Of a multimodal model's file it keeps the language
  /// model's.
  Config(const Topology& topology, const std::filesystem::path& folder);

  bool has(const std::string& key);
  bool overridden(const std::string& key) const;

  int64_t integer(const std::string& key, int64_t fallback, int64_t least, int64_t most);
  int64_t size(const std::string& key, int64_t fallback, int64_t most = max_width);
  /// For a size that null turns off, as does 0 since TOML has no null. Returns 0 for those.
  int64_t size_or_none(const std::string& key, int64_t fallback, int64_t most);
  /// A list of `count` numbers above 0, which must be there.
  std::vector<float> factors(const std::string& key, int64_t count);
  double non_negative(const std::string& key, double fallback);
  /// With no fallback the key must be there.
  double positive(const std::string& key, std::optional<double> fallback);
  double probability(const std::string& key, double fallback);
  bool flag(const std::string& key, bool fallback);
  std::string text(const std::string& key, const std::string& fallback);
  /// Null if absent.
  const nlohmann::json& value(const std::string& key);

  /// Makes known the keys that leave the model as it is.
  void allow(std::initializer_list<const char*> keys);
  /// Likewise, for keys whose type transformers checks when it loads an export.
  void allow_flags(std::initializer_list<const char*> keys);
  void allow_integers(std::initializer_list<const char*> keys);
  /// Moves a key to the name that the family uses for it.
  void rename(const std::string& alias, const std::string& key);
  void set(const std::string& key, nlohmann::json value);
  /// Leaves a null alone, which for a token id means that there is none.
  void set_default(const std::string& key, nlohmann::json value);
  /// `set_default` for each key of a JSON object.
  void set_defaults(std::string_view object);
  /// Refuses any value but `supported`, for a key that could select what is not implemented.
  void require(const std::string& key, const nlohmann::json& supported);
  void erase(const std::string& key);

  [[noreturn]] void refuse(const std::string& key, const std::string& problem) const;
  /// Refuses any key typed into the topology that no getter has asked for.
  void refuse_unknown_keys();

  std::string dump() const;
  /// With the other models of a multimodal one, and before any getter's change.
  std::string dump_as_given() const { return given_.dump(); }

 private:
  template <class Test>
  const nlohmann::json& checked(const std::string& key, const Test& test, const std::string& rule);
  /// Stores the value with that type, since transformers refuses 1 for 1.0.
  template <class Type>
  Type keep_as(const std::string& key, Type value);

  const Topology& topology_;
  std::filesystem::path file_;
  nlohmann::json values_ = nlohmann::json::object();
  nlohmann::json overrides_;
  nlohmann::json given_ = nlohmann::json::object();
  std::set<std::string> known_;
  std::map<std::string, std::string> aliases_;  // the name that an override used for a key
};

}  // namespace actorpp
