#pragma once

#include <string>

namespace actorpp::dsl {

/// What to tell someone who wrote `name` in `table`, which is empty at the top of the file.
std::string unknown_key_problem(const std::string& table, const std::string& name);

/// The same for a table, by its dotted name.
std::string unknown_table_problem(const std::string& table);

}  // namespace actorpp::dsl
