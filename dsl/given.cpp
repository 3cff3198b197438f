#include "dsl/given.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <utility>

#include "actorpp/error.hpp"
#include "dsl/nearest.hpp"
#include "dsl/toml_text.hpp"

namespace actorpp::dsl {
namespace {

std::string shown(const toml::node& node) {
  if (node.is_table()) return "a table";
  if (const auto* list = node.as_array()) return fmt::format("a list of {}", list->size());
  if (const auto* text = node.as_string()) return "the text " + toml_text(excerpt(text->get()));
  if (const auto* number = node.as_floating_point()) return toml_text(number->get());
  std::ostringstream stream;
  stream << toml::node_view(node);
  return stream.str();
}

/// "name" or "owner/name", in the characters that the hub allows.
bool could_be_hub_name(std::string_view name) {
  return lower_case(name).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_./") ==
             std::string::npos &&
         std::ranges::count(name, '/') <= 1 && !name.starts_with('.') && !name.starts_with('/') &&
         !name.ends_with('/');
}

}  // namespace

Given::Given(const Document& document, const toml::node& node, std::string key,
             std::string expected)
    : document_(&document), node_(&node), key_(std::move(key)), expected_(std::move(expected)) {}

bool Given::is_word(std::string_view word) const {
  return node_->is_string() && lower_case(node_->as_string()->get()) == word;
}

bool Given::flag() const {
  if (!node_->is_boolean()) mismatch();
  return node_->as_boolean()->get();
}

int64_t Given::whole(int64_t low, int64_t high) const {
  const auto* value = node_->as_integer();
  if (value == nullptr || value->get() < low || value->get() > high) mismatch();
  return value->get();
}

double Given::number(const Interval& interval) const {
  if (!node_->is_number()) mismatch();
  const double value = node_->is_integer() ? static_cast<double>(node_->as_integer()->get())
                                           : node_->as_floating_point()->get();
  const bool above = interval.without_low ? value > interval.low : value >= interval.low;
  const bool below = interval.without_high ? value < interval.high : value <= interval.high;
  if (!above || !below) mismatch();
  return value;
}

std::string Given::text() const {
  if (const auto* value = node_->as_string()) {
    if (value->get().empty() || value->get().find('\0') != std::string::npos) mismatch();
    return value->get();
  }
  // In --set output.dir=2024 the bare word only happens to be a number too.
  const std::string* typed = document_->typed(key_);
  if (typed == nullptr || node_->is_boolean() || typed->find_first_of("[{") == 0) mismatch();
  return *typed;
}

size_t Given::choice(const std::vector<std::string>& words) const {
  const std::string word = lower_case(text());
  const auto found = std::ranges::find(words, word);
  if (found != words.end()) return found - words.begin();
  const auto nearest = nearest_name(word, words);
  mismatch(nearest ? fmt::format(". Did you mean \"{}\"?", *nearest) : "");
}

std::filesystem::path Given::path() const {
  std::string name = text();
  if (const char* home = std::getenv("HOME"); home != nullptr && name.starts_with("~/")) {
    name.replace(0, 1, home);
  }
  const std::filesystem::path path = (document_->folder(*node_) / name).lexically_normal();
  return path.has_filename() ? path : path.parent_path();
}

std::string Given::folder_or_hub_name() const {
  std::string name = text();
  const std::filesystem::path folder = path();
  std::error_code ignored;
  if (std::filesystem::is_directory(folder, ignored)) return folder;
  if (std::filesystem::is_regular_file(folder, ignored)) {
    refuse(fmt::format("{} is a file; name the folder that holds it", folder.string()));
  }
  if (could_be_hub_name(name)) return name;
  // A run resumes where its source is gone, so whoever opens the folder reports that.
  return folder;
}

std::vector<Given> Given::items() const {
  if (!is_list()) return {*this};
  std::vector<Given> items;
  for (const toml::node& item : *node_->as_array()) {
    items.emplace_back(*document_, item, key_, expected_);
  }
  return items;
}

std::vector<std::pair<std::string, Given>> Given::entries() const {
  if (!node_->is_table()) mismatch();
  std::vector<std::pair<std::string, Given>> entries;
  for (const auto& [name, value] : *node_->as_table()) {
    entries.emplace_back(name.str(), Given(*document_, value, key_, expected_));
  }
  return entries;
}

Given Given::within(const std::string& name, std::string expected) const {
  return {*document_, *node_, key_ + "." + name, std::move(expected)};
}

void Given::refuse(const std::string& problem) const {
  throw InputError(fmt::format("{}: {}: {}", document_->origin(*node_), key_, problem));
}

void Given::mismatch(const std::string& hint) const {
  refuse(fmt::format("must be {}, not {}{}", expected_, shown(*node_), hint));
}

}  // namespace actorpp::dsl
