#pragma once

#include <fmt/ranges.h>

#include <array>

#include "data/record.hpp"

namespace actorpp::data {

inline std::string shown(const nlohmann::json& value) {
  if (value.is_structured()) return value.is_array() ? "a list" : "an object";
  const std::string text = value.dump();
  return text.size() <= 40 ? text : "a string";
}

/// A record's fields by our names, which data.fields may map to others or ignore.
class RecordFields {
 public:
  using json = nlohmann::json;

  RecordFields(JsonRecord& record, const SampleRules& rules, const Origin& origin)
      : record_(record), object_(record.object), rules_(rules), origin_(origin) {}

  template <class... Arguments>
  [[noreturn]] void refuse(fmt::format_string<Arguments...> problem,
                           Arguments&&... arguments) const {
    origin_.refuse(record_.line, fmt::format(problem, std::forward<Arguments>(arguments)...));
  }

  [[noreturn]] void refuse_missing(const std::string& wanted) const {
    std::vector<std::string> present;
    for (auto field = object_.begin(); field != object_.end() && present.size() < 12; ++field) {
      if (!field->is_null()) present.push_back(shown(field.key()));
    }
    refuse(
        "the record has no {}; its fields are [{}]. Where a file's names differ, give them in "
        R"(data.fields, as in {{ prompt = "question", completion = "answer" }})",
        wanted, fmt::join(present, ", "));
  }

  std::string name(const std::string& field) const {
    const auto renamed = rules_.fields.find(field);
    return renamed == rules_.fields.end() ? field : renamed->second;
  }

  /// Tables written as JSON have null where a row lacks a field.
  json* find(const std::string& field) const {
    const auto found = object_.find(name(field));
    return found == object_.end() || ignored(field) || found->is_null() ? nullptr : &*found;
  }

  bool ignored(const std::string& field) const { return !field.empty() && name(field).empty(); }

  bool renamed(const std::string& field) const {
    return rules_.fields.contains(field) && !ignored(field);
  }

  /// The field that marks the record's form; empty if it has none of the four. One that data.fields
  /// renames wins over one that a stray field suggests, and else the first.
  std::string form() const {
    constexpr std::array forms = {"input_ids", "messages", "completion", "text"};
    const auto named = [&](const std::string& kind) {
      return renamed(kind) || (kind == "completion" && renamed("prompt")) ||
             (kind == "input_ids" && renamed("labels"));
    };
    for (const char* kind : forms) {
      if (named(kind) && find(kind) != nullptr) return kind;
    }
    for (const char* kind : forms) {
      if (find(kind) != nullptr) return kind;
    }
    for (const char* kind : forms) {
      if (named(kind)) return kind;
    }
    return "";
  }

 protected:
  const JsonRecord& record_;
  json& object_;
  const SampleRules& rules_;
  const Origin& origin_;
};

}  // namespace actorpp::data
