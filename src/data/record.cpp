#include "data/record.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>
#include <vector>

#include "data/json_records.hpp"
#include "data/value_names.hpp"
#include "dsl/nearest.hpp"

namespace actorpp::data {
namespace {

using nlohmann::json;

constexpr int max_message_depth = 64;

/// The field that marks each form of record. A record that has several is read as the first.
constexpr std::array<const char*, 4> forms = {"input_ids", "messages", "completion", "text"};

bool deeper_than(const json& value, int depth) {
  if (!value.is_structured()) return false;
  return depth == 0 || std::any_of(value.begin(), value.end(), [&](const json& inner) {
           return deeper_than(inner, depth - 1);
         });
}

std::string shown(const json& value) {
  if (value.is_structured()) return value.is_array() ? "a list" : "an object";
  const std::string text = value.dump();
  return text.size() <= 40 ? text : "a string";
}

class RecordReader {
 public:
  RecordReader(json& object, const SampleRules& rules, const std::filesystem::path& file,
               int64_t line)
      : object_(object), rules_(rules), file_(file), line_(line) {}

  Record read() {
    const std::string kind = form();
    if (kind == "input_ids") return {line_, sample()};
    json texts = json::object();
    if (kind == "completion") {
      texts["prompt"] = text("prompt");
      texts["completion"] = text("completion");
    } else if (rules_.encoder_decoder) {
      refuse(R"(T5 takes only pairs, but this record has "{}"; give "prompt" and "completion")",
             name(kind));
    } else {
      texts[kind] = kind == "text" ? text(kind) : messages();
    }
    return {line_, std::move(texts)};
  }

 private:
  template <class... Arguments>
  [[noreturn]] void refuse(fmt::format_string<Arguments...> problem,
                           Arguments&&... arguments) const {
    refuse_line(file_, line_, fmt::format(problem, std::forward<Arguments>(arguments)...));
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
    return found == object_.end() || found->is_null() ? nullptr : &*found;
  }

  json& require(const std::string& field) const {
    json* value = find(field);
    if (value == nullptr && object_.contains(name(field))) {
      refuse(R"("{}" is null; give it a value, or remove the record)", name(field));
    }
    if (value == nullptr) refuse_missing('"' + name(field) + '"');
    return *value;
  }

  /// A form that data.fields names comes before one that an extra field happens to suggest.
  std::string form() const {
    const auto named = [&](const std::string& kind) {
      return rules_.fields.contains(kind) ||
             (kind == "completion" && rules_.fields.contains("prompt")) ||
             (kind == "input_ids" && rules_.fields.contains("labels"));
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
    if (find("prompt") != nullptr) return "completion";
    refuse_missing(R"("text", "prompt" and "completion", "messages" or "input_ids")");
  }

  json text(const std::string& field) const {
    const json& value = require(field);
    if (!value.is_string()) {
      refuse(R"("{}" must be a string, but is {})", name(field), shown(value));
    }
    return value;
  }

  json messages() const {
    json& turns = require("messages");
    if (!turns.is_array()) {
      refuse(R"("{}" must be a list of messages, but is {})", name("messages"), shown(turns));
    }
    if (deeper_than(turns, max_message_depth)) {
      refuse(R"("{}" is nested over {} deep)", name("messages"), max_message_depth);
    }
    bool answered = false;
    for (size_t index = 0; index < turns.size(); ++index) {
      json& turn = turns[index];
      if (!turn.is_object() || !turn["role"].is_string() ||
          !(turn["content"].is_string() ||
            (turn["content"].is_null() && turn.contains("tool_calls")))) {
        refuse(R"(message {} needs the strings "role" and "content")", index + 1);
      }
      turn["role"] = lower_case(turn["role"].get<std::string>());
      answered = answered || turn["role"] == "assistant";
    }
    if (!answered) {
      refuse(R"(no message has the role "assistant", so there is nothing to learn; add one)");
    }
    return std::move(turns);
  }

  std::vector<int32_t> ids(const std::string& field) const {
    const json& list = require(field);
    if (!list.is_array()) {
      refuse(R"("{}" must be a list of integers, but is {})", name(field), shown(list));
    }
    std::vector<int32_t> result;
    result.reserve(list.size());
    for (const json& item : list) {
      const double id = item.is_number() ? item.get<double>() : 0.5;
      if (id != std::floor(id)) {
        refuse(R"("{}" must hold only integers, but item {} is {})", name(field), result.size() + 1,
               shown(item));
      }
      const bool labels = field == "labels";
      if ((id < 0 || id >= rules_.vocab_size) && !(labels && id == value_names::unscored)) {
        refuse(
            R"(token {} in "{}" is outside the vocabulary, 0 to {}{}; use the model's tokenizer, )"
            "or a larger vocab_size",
            shown(item), name(field), rules_.vocab_size - 1, labels ? " or -100" : "");
      }
      result.push_back(static_cast<int32_t>(id));
    }
    return result;
  }

  /// Samples are packed with no padding, so what the file marks as padding goes.
  void remove_padding(Sample& sample) const {
    const json* mask = find("attention_mask");
    if (mask == nullptr || !mask->is_array() || mask->size() != sample.tokens.size()) return;
    const auto unpadded = [&](const std::vector<int32_t>& values) {
      std::vector<int32_t> kept;
      for (size_t index = 0; index < values.size(); ++index) {
        if ((*mask)[index] != 0 && (*mask)[index] != false) kept.push_back(values[index]);
      }
      return kept;
    };
    sample.tokens = unpadded(sample.tokens);
    if (!rules_.encoder_decoder) sample.labels = unpadded(sample.labels);
  }

  void check_length(const std::string& field, int64_t length) const {
    if (length == 0) refuse(R"("{}" is empty; remove the record)", name(field));
    if (length > rules_.seq_len) {
      refuse(R"("{}" has {} tokens, more than data.seq_len = {}; raise that, or cut the sample)",
             name(field), length, rules_.seq_len);
    }
  }

  Sample sample() const {
    Sample result{.tokens = ids("input_ids")};
    const bool labelled = find("labels") != nullptr;
    if (rules_.encoder_decoder && !labelled) {
      refuse(R"(T5 takes only pairs, but this record has no "{}" for the target)", name("labels"));
    }
    result.labels = labelled ? ids("labels") : result.tokens;
    if (!rules_.encoder_decoder && result.labels.size() != result.tokens.size()) {
      refuse(R"("{}" has {} items but "{}" has {}; give one label a token, not shifted)",
             name("labels"), result.labels.size(), name("input_ids"), result.tokens.size());
    }
    remove_padding(result);
    check_length("input_ids", std::ssize(result.tokens));
    check_length("labels", std::ssize(result.labels));
    return result;
  }

  json& object_;
  const SampleRules& rules_;
  const std::filesystem::path& file_;
  int64_t line_;
};

}  // namespace

Record read_record(json& object, const SampleRules& rules, const std::filesystem::path& file,
                   int64_t line) {
  return RecordReader(object, rules, file, line).read();
}

}  // namespace actorpp::data
