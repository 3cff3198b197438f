#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "dsl/given.hpp"

// The values that a key takes, each as the text of a JSON Schema.
namespace actorpp::dsl::shape {

std::string flag();
std::string whole(int64_t low, int64_t high);
std::string number(const Interval& interval);
std::string text();
std::string words(const std::vector<std::string>& words);  // in any letter case
std::string list(const std::string& item, int least = 0, std::optional<int> most = std::nullopt);
std::string table(const std::vector<std::pair<std::string, std::string>>& keys);
std::string either(const std::vector<std::string>& shapes);

}  // namespace actorpp::dsl::shape
