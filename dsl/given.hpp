#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "dsl/document.hpp"

namespace actorpp::dsl {

/// The numbers from `low` to `high`. NaN and the infinities are in none.
struct Interval {
  double low = 0;
  double high = std::numeric_limits<double>::max();
  bool without_low = false;
  bool without_high = false;
};

/// A value as the user gave it. Each reader returns it as one type, or throws an InputError that
/// says where it stands and what the key takes.
class Given {
 public:
  Given(const Document& document, const toml::node& node, std::string key, std::string expected);

  const toml::node& node() const { return *node_; }
  bool is_list() const { return node_->is_array(); }
  bool is_word(std::string_view word) const;  // in any letter case

  bool flag() const;
  int64_t whole(int64_t low, int64_t high) const;
  double number(const Interval& interval) const;
  std::string text() const;  // never empty
  size_t choice(const std::vector<std::string>& words) const;
  std::filesystem::path path() const;  // absolute
  std::string folder_or_hub_name() const;

  /// A list's items. Any other value is a list of one.
  std::vector<Given> items() const;
  /// The same value, as that of the key `name` within this one.
  Given within(const std::string& name, std::string expected) const;
  /// A table's values, by name.
  std::vector<std::pair<std::string, Given>> entries() const;

  [[noreturn]] void refuse(const std::string& problem) const;
  [[noreturn]] void mismatch(const std::string& hint = "") const;

 private:
  const Document* document_;
  const toml::node* node_;
  std::string key_;
  std::string expected_;  // "a whole number from 1 to 4096"
};

}  // namespace actorpp::dsl
