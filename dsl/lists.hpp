#pragma once

#include "dsl/keys.hpp"

// The keys whose values are lists of tables.
namespace actorpp::dsl {

Key train_data_key();
Key eval_data_key();
Key parameter_groups_key();

}  // namespace actorpp::dsl
