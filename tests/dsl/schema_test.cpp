#include <doctest/doctest.h>

#include <nlohmann/json.hpp>
#include <regex>

#include "dsl/given.hpp"
#include "dsl/keys.hpp"
#include "tests/support/scratch.hpp"

namespace actorpp::testing {
namespace {

using nlohmann::json;

bool has_type(const json& value, const std::string& type) {
  return type == "integer" ? value.is_number_integer() : type == value.type_name();
}

bool accepts(const json& schema, const json& value);

bool meets(const std::string& keyword, const json& rule, const json& value) {
  if (keyword == "description" || keyword == "default" || keyword == "type") return true;
  if (keyword == "minimum") return value >= rule;
  if (keyword == "maximum") return value <= rule;
  if (keyword == "exclusiveMinimum") return value > rule;
  if (keyword == "exclusiveMaximum") return value < rule;
  if (keyword == "minLength") return value.get<std::string>().size() >= rule;
  if (keyword == "minItems") return value.size() >= rule;
  if (keyword == "maxItems") return value.size() <= rule;
  if (keyword == "enum") return std::find(rule.begin(), rule.end(), value) != rule.end();
  if (keyword == "pattern") {
    return std::regex_search(value.get<std::string>(), std::regex(rule.get<std::string>()));
  }
  if (keyword == "items") {
    return std::ranges::all_of(value, [&](const json& item) { return accepts(rule, item); });
  }
  if (keyword == "anyOf") {
    return std::ranges::any_of(rule, [&](const json& shape) { return accepts(shape, value); });
  }
  throw std::logic_error("the test does not know " + keyword);
}

bool accepts(const json& schema, const json& value) {
  if (schema.contains("type") && !has_type(value, schema["type"])) return false;
  for (const auto& [keyword, rule] : schema.items()) {
    if (!meets(keyword, rule, value)) return false;
  }
  return true;
}

json entry_for(const json& schema, const std::string& dotted) {
  const std::string path = std::regex_replace(dotted, std::regex("\\."), "/properties/");
  return schema.at(json::json_pointer("/properties/" + path));
}

bool parser_accepts(const dsl::Key& key, const json& value) {
  const dsl::Document document("value = " + value.dump(), "t.toml", {});
  Topology topology;
  topology.model.lora.emplace();
  const dsl::Given given(document, *document.root().get("value"), key.dotted(), key.expected);
  return refusal([&] { key.read(given, topology); }).empty();
}

/// Adds the words and bounds that `schema` names, and their neighbours.
void add_edges(const json& schema, json& values) {
  for (const json& word : schema.value("enum", json::array())) values.push_back(word);
  for (const char* bound : {"minimum", "maximum"}) {
    if (!schema.contains(bound) || schema[bound] > 1e15) continue;
    for (const int step : {-1, 0, 1}) values.push_back(schema[bound].get<int64_t>() + step);
  }
  for (const json& shape : schema.value("anyOf", json::array())) add_edges(shape, values);
}

TEST_CASE("the schema takes the values that the parser takes") {
  const json schema = json::parse(topology_schema());
  for (const dsl::Key& key : dsl::keys()) {
    const json entry = entry_for(schema, key.dotted());
    json values = json::parse(R"([true, false, -1, 0, 1, 2, 0.5, 1.5, "", "auto", "AUTO", "SGD",
        "80GB", "1.5 gib", "80", "cpu", [], [1], [-1], [1, 2], [1, 2, 3], [0.5, 0.9], ["cpu"], [""], [true]])");
    add_edges(entry, values);
    if (entry.contains("default")) values.push_back(entry["default"]);
    for (const json& value : values) {
      INFO(key.dotted(), " = ", value.dump());
      // A device map's text has a grammar of its own, which the schema leaves to the parser.
      if (key.name == "device_map" && value.is_string() && !parser_accepts(key, value)) continue;
      CHECK(accepts(entry, value) == parser_accepts(key, value));
    }
  }
}

TEST_CASE("the schema allows unknown keys only in the model's config") {
  const json schema = json::parse(topology_schema());
  CHECK(schema["additionalProperties"] == false);
  for (const std::string& table : dsl::tables()) {
    CHECK(entry_for(schema, table)["additionalProperties"] == (table == "model.config"));
  }
  CHECK(entry_for(schema, "optimizer.lr")["default"] == 3e-4);
}

}  // namespace
}  // namespace actorpp::testing
