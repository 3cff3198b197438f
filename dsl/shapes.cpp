#include "dsl/shapes.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cctype>

namespace actorpp::dsl::shape {

std::string flag() { return R"({"type": "boolean"})"; }

std::string whole(int64_t low, int64_t high) {
  return fmt::format(R"({{"type": "integer", "minimum": {}, "maximum": {}}})", low, high);
}

std::string number(const Interval& interval) {
  const std::string high = fmt::format(
      R"(, "{}": {})", interval.without_high ? "exclusiveMaximum" : "maximum", interval.high);
  return fmt::format(R"({{"type": "number", "{}": {}{}}})",
                     interval.without_low ? "exclusiveMinimum" : "minimum", interval.low,
                     interval.high < Interval().high ? high : "");
}

std::string text() { return R"({"type": "string", "minLength": 1})"; }

std::string words(const std::vector<std::string>& words) {
  // Editors suggest the enum. The pattern, whose dialect has no flags, allows any letter case.
  std::string pattern;
  for (const unsigned char letter : fmt::format("{}", fmt::join(words, "|"))) {
    pattern += std::isalpha(letter) != 0 ? fmt::format("[{:c}{:c}]", letter, std::toupper(letter))
                                         : fmt::format("{:c}", letter);
  }
  return either({fmt::format(R"({{"enum": ["{}"]}})", fmt::join(words, R"(", ")")),
                 fmt::format(R"json({{"type": "string", "pattern": "^({})$"}})json", pattern)});
}

std::string list(const std::string& item, int least, std::optional<int> most) {
  return fmt::format(R"({{"type": "array", "items": {}, "minItems": {}{}}})", item, least,
                     most ? fmt::format(R"(, "maxItems": {})", *most) : "");
}

std::string table(const std::vector<std::pair<std::string, std::string>>& keys) {
  std::vector<std::string> properties;
  properties.reserve(keys.size());
  for (const auto& [name, shape] : keys) properties.push_back(fmt::format("{:?}: {}", name, shape));
  return fmt::format(R"({{"type": "object", "additionalProperties": false, "properties": {{{}}}}})",
                     fmt::join(properties, ", "));
}

std::string either(const std::vector<std::string>& shapes) {
  return fmt::format(R"({{"anyOf": [{}]}})", fmt::join(shapes, ", "));
}

}  // namespace actorpp::dsl::shape
