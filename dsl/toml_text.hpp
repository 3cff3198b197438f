#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <concepts>
#include <filesystem>
#include <string>
#include <vector>

// Values as TOML. toml++'s own writer would turn 0.0003 into 0.00029999999999999997.
namespace actorpp::dsl {

inline std::string toml_text(const std::string& text) {
  std::string quoted = "\"";
  for (const unsigned char byte : text) {
    if (byte == '"' || byte == '\\') quoted += '\\';
    quoted += byte < ' ' || byte == 0x7F ? fmt::format("\\u{:04X}", byte)
                                         : std::string(1, static_cast<char>(byte));
  }
  return quoted + '"';
}

inline std::string toml_text(const std::filesystem::path& path) { return toml_text(path.string()); }

template <std::integral Whole>
std::string toml_text(Whole value) {
  return fmt::format("{}", value);
}

inline std::string toml_text(double value) {
  const std::string digits = fmt::format("{}", value);
  return digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits;
}

template <class Range>
std::string toml_list(const Range& items) {
  std::vector<std::string> texts;
  texts.reserve(items.size());
  for (const auto& item : items) texts.push_back(toml_text(item));
  return fmt::format("[{}]", fmt::join(texts, ", "));
}

inline std::string toml_key(const std::string& key) {
  const bool bare = !key.empty() && key.find_first_not_of(
                                        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
                                        "0123456789_-") == std::string::npos;
  return bare ? key : toml_text(key);
}

}  // namespace actorpp::dsl
