#pragma once

#include <map>
#include <string>

// [model.config] is TOML to the user and JSON to the model.
namespace actorpp::dsl {

class Document;

/// The document's [model.config] as a JSON object. Throws InputError for what JSON cannot hold.
std::string read_model_config(const Document& document);

/// Each key of a JSON object, with its value as TOML.
std::map<std::string, std::string> model_config_texts(const std::string& json);

}  // namespace actorpp::dsl
