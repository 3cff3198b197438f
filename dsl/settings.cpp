#include "dsl/settings.hpp"

#include <map>
#include <set>
#include <utility>

#include "dsl/keys.hpp"
#include "dsl/model_config.hpp"
#include "dsl/toml_text.hpp"

namespace actorpp {
namespace {

/// The keys that `table` sets, each with its value as TOML.
std::vector<std::pair<std::string, std::string>> settings_in(const Topology& topology,
                                                             const std::string& table) {
  if (table == dsl::config_table) {
    const auto texts = dsl::model_config_texts(topology.model.config_json);
    return {texts.begin(), texts.end()};
  }
  std::vector<std::pair<std::string, std::string>> settings;
  for (const dsl::Key& key : dsl::keys()) {
    if (key.table != table) continue;
    if (const auto text = key.write(topology)) settings.emplace_back(key.name, *text);
  }
  return settings;
}

std::map<std::string, std::string> all_settings(const Topology& topology) {
  std::map<std::string, std::string> settings;
  for (const std::string& table : dsl::tables()) {
    for (const auto& [name, text] : settings_in(topology, table)) {
      settings[table + "." + name] = text;
    }
  }
  return settings;
}

}  // namespace

std::string Topology::to_toml() const {
  Topology written = *this;
  written.model.random_init |= model.source.empty();
  std::string toml;
  for (const std::string& table : dsl::tables()) {
    const auto settings = settings_in(written, table);
    if (settings.empty()) continue;
    toml += fmt::format("{}[{}]\n", toml.empty() ? "" : "\n", table);
    for (const auto& [name, text] : settings) {
      toml += fmt::format("{} = {}\n", dsl::toml_key(name), text);
    }
  }
  return toml;
}

std::vector<std::string> differing_keys(const Topology& first, const Topology& second) {
  auto first_settings = all_settings(first);
  auto second_settings = all_settings(second);
  std::set<std::string> keys;
  for (const auto& [key, text] : first_settings) keys.insert(key);
  for (const auto& [key, text] : second_settings) keys.insert(key);
  std::erase_if(keys, [&](const auto& key) { return first_settings[key] == second_settings[key]; });
  return {keys.begin(), keys.end()};
}

std::string value_text(const Topology& topology, const std::string& key) {
  const auto settings = all_settings(topology);
  const auto found = settings.find(key);
  return found == settings.end() ? "unset" : found->second;
}

}  // namespace actorpp
