#include "dsl/model_config.hpp"

#include <cmath>
#include <nlohmann/json.hpp>

#include "dsl/given.hpp"
#include "dsl/keys.hpp"
#include "dsl/nearest.hpp"
#include "dsl/toml_text.hpp"

namespace actorpp::dsl {
namespace {

using nlohmann::json;

json to_json(const Document& document, const toml::node& node, const std::string& key) {
  if (const auto* table = node.as_table()) {
    json object = json::object();
    for (const auto& [name, value] : *table) {
      object[std::string(name.str())] = to_json(document, value, key + "." + excerpt(name.str()));
    }
    return object;
  }
  if (const auto* list = node.as_array()) {
    json array = json::array();
    for (const toml::node& item : *list) array.push_back(to_json(document, item, key));
    return array;
  }
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* flag = node.as_boolean()) return flag->get();
  if (const auto* whole = node.as_integer()) return whole->get();
  const auto* number = node.as_floating_point();
  if (number != nullptr && std::isfinite(number->get())) return number->get();
  Given(document, node, key, "a finite number, text, true, false, a list or a table").mismatch();
}

std::string to_toml(const json& value) {
  if (value.is_string()) return toml_text(value.get<std::string>());
  if (value.is_number_float()) return toml_text(value.get<double>());
  if (value.is_primitive()) return value.dump();
  std::vector<std::string> parts;
  for (const auto& item : value.items()) {
    if (item.value().is_null()) continue;
    parts.push_back((value.is_object() ? toml_key(item.key()) + " = " : "") +
                    to_toml(item.value()));
  }
  const std::string joined = fmt::format("{}", fmt::join(parts, ", "));
  return value.is_object() ? "{ " + joined + " }" : "[" + joined + "]";
}

}  // namespace

std::string read_model_config(const Document& document) {
  const toml::node* config = document.root().at_path(config_table).node();
  if (config == nullptr) return "{}";
  json object = to_json(document, *config, config_table);
  // It is a word like our own, in any letter case; transformers knows only the lower one.
  if (const auto family = object.find("model_type");
      family != object.end() && family->is_string()) {
    *family = lower_case(family->get<std::string>());
  }
  return object.dump(-1, ' ', false, json::error_handler_t::replace);
}

std::map<std::string, std::string> model_config_texts(const std::string& text) {
  std::map<std::string, std::string> texts;
  const json config = json::parse(text);
  for (const auto& item : config.items()) {
    if (!item.value().is_null()) texts[item.key()] = to_toml(item.value());
  }
  return texts;
}

}  // namespace actorpp::dsl
