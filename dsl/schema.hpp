#pragma once

#include <string>

namespace actorpp::dsl {

/// One line on what a key or a table is for, by its dotted name.
const std::string& meaning_of(const std::string& name);

/// The topology language as a JSON Schema. It knows each key's values, but not which go together.
std::string json_schema();

}  // namespace actorpp::dsl
