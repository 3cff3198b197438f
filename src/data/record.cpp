#include "data/record.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "base/value_names.hpp"
#include "data/json_records.hpp"
#include "data/record_fields.hpp"
#include "data/record_forms.hpp"
#include "dsl/nearest.hpp"

namespace actorpp::data {
namespace {

using nlohmann::json;

/// Each gives a 0 or a 1 for every label.
constexpr std::array masks = {"completion_mask", "assistant_masks", "loss_mask"};
/// What a record hands to the chat template beside its messages.
constexpr std::array template_variables = {"tools", "documents", "chat_template_kwargs"};
/// A message is not learnt if one of these is 0: OpenAI's, axolotl's and ms-swift's names.
constexpr std::array message_weights = {"weight", "train", "training", "loss"};

/// Empty if it is neither 0 nor 1.
std::optional<bool> as_bit(const json& given) {
  // A CSV's cells are text.
  const json value =
      given.is_string() ? json::parse(lower_case(given.get<std::string>()), nullptr, false) : given;
  if (value.is_discarded()) return std::nullopt;
  if (value == 1 || value == true) return true;
  if (value == 0 || value == false) return false;
  return std::nullopt;
}

bool is_blank(const json& value) {
  return value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
}

class RecordReader : RecordFields {
 public:
  using RecordFields::RecordFields;

  Record read() {
    std::string kind = form();
    if (kind.empty() && find("prompt") != nullptr) kind = "completion";
    if (kind.empty())
      refuse_missing(R"("text", "prompt" and "completion", "messages" or "input_ids")");
    Record result{.line = record_.line};
    if (kind == "input_ids") {
      result.content = sample();
    } else if (kind == "completion") {
      result.content = json{{"prompt", text("prompt")}, {"completion", text("completion")}};
    } else if (rules_.encoder_decoder) {
      refuse(R"(T5 takes only pairs, but this record has "{}"; give "prompt" and "completion")",
             name(kind));
    } else {
      result.content = kind == "text" ? json{{"text", text(kind)}} : conversation();
    }
    if (rules_.conversion == 1) return result;
    result.form = fmt::format(R"("{}")", fmt::join(used_, R"(" and ")"));
    for (const auto& [field, value] : object_.items()) {
      if (value.is_null() || ignored(field) || std::ranges::count(used_, field) > 0) continue;
      refuse_if_it_matters(field, value, kind);
      result.left_out.push_back(field);
    }
    return result;
  }

 private:
  /// As `find`, for a field that is then applied.
  json* take(const std::string& field) {
    json* value = find(field);
    if (value != nullptr) used_.push_back(name(field));
    return value;
  }

  template <class... Arguments>
  [[noreturn]] void refuse_field(const std::string& field, fmt::format_string<Arguments...> why,
                                 Arguments&&... arguments) const {
    refuse(R"("{0}" {1}. To train without it, set data.ignore_fields = ["{0}"])", field,
           fmt::format(why, std::forward<Arguments>(arguments)...));
  }

  /// Other trainers apply these fields, so training without one would learn something else.
  void refuse_if_it_matters(const std::string& field, const json& value,
                            const std::string& kind) const {
    const auto among = [&](std::initializer_list<std::string_view> names) {
      return std::ranges::count(names, field) > 0 && !is_blank(value);
    };
    if (std::ranges::count(masks, field) > 0) {
      refuse_field(field, R"(masks tokens, and this record is text; give its "input_ids")");
    }
    if (among({"weight", "sample_weight", "loss_weight"}) && as_bit(value) != true) {
      refuse_field(field, "is not 1, and every record counts the same; repeat or remove records");
    }
    if (among({"label"}) && as_bit(value) == false && kind != "text" && kind != "input_ids") {
      refuse_field(field, "marks this answer as a bad one; remove the record");
    }
    if (among({"image", "images", "audio", "audios", "videos", "pixel_values"})) {
      refuse_field(field, "is not text, and only text is trained on");
    }
    if (among({"shift_labels"})) refuse_field(field, R"(is not read; give "labels", not shifted)");
    if (value.is_array() && ((among({"seq_lengths"}) && value.size() > 1) ||
                             (among({"position_ids"}) && is_packed(value)))) {
      refuse_field(field, "packs several samples into one; give each a record of its own");
    }
    if (kind == "completion" &&
        among({"input", "instruction", "context", "system", "system_prompt", "history"}) &&
        !is_within(value, *find("prompt"))) {
      refuse_field(field, R"(would be left out of the prompt; join it to "{}")", name("prompt"));
    }
    if (kind == "completion" && among({"tools", "documents"})) {
      refuse_field(field, R"(goes to a chat template, and a pair has none; give "messages")");
    }
    if (kind == "messages" && among({"system", "system_prompt"}) &&
        find(kind)->front()["role"] != "system") {
      refuse_field(field, R"(would be left out; make it a first message with the role "system")");
    }
  }

  bool is_packed(const json& positions) const {
    const json* mask = find("attention_mask");
    for (size_t index = 1; index + 1 < positions.size(); ++index) {
      const bool padded = mask != nullptr && index < mask->size() && (*mask)[index - 1] == 0;
      if (!padded && positions[index] == 0 && positions[index + 1] == 1) return true;
    }
    return false;
  }

  static bool is_within(const json& part, const json& text) {
    return part.is_string() && text.get_ref<const std::string&>().find(
                                   part.get_ref<const std::string&>()) != std::string::npos;
  }

  json& require(const std::string& field) {
    json* value = take(field);
    if (value == nullptr && object_.contains(name(field))) {
      refuse(R"("{}" is null; give it a value, or remove the record)", name(field));
    }
    if (value == nullptr) refuse_missing('"' + name(field) + '"');
    return *value;
  }

  json text(const std::string& field) {
    const json& value = require(field);
    if (!value.is_string()) {
      refuse(R"("{}" must be a string, but is {}{})", name(field), shown(value),
             value.is_array() ? R"(; give a conversation as "messages")" : "");
    }
    return value;
  }

  json& messages() {
    json& turns = require("messages");
    if (!turns.is_array()) {
      refuse(R"("{}" must be a list of messages, but is {})", name("messages"), shown(turns));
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
    return turns;
  }

  /// Whether the message is learnt.
  bool is_scored(const json& turn, size_t number) const {
    const bool assistant = turn["role"] == "assistant";
    bool scored = assistant;
    for (const char* key : message_weights) {
      if (!turn.contains(key) || turn[key].is_null() || ignored(key)) continue;
      const std::optional<bool> bit = as_bit(turn[key]);
      if (!bit) refuse_field(key, "of message {} is {}; give 0 or 1", number, shown(turn[key]));
      if (*bit && !assistant) {
        refuse_field(key, "asks to learn message {}, and only the assistant's are", number);
      }
      scored = scored && *bit;
    }
    for (const char* key : {"masked", "mask", "trainable", "loss_mask", "step_loss_mask",
                            "loss_weight", "loss_scale", "train_detail"}) {
      if (!turn.contains(key) || turn[key].is_null() || ignored(key)) continue;
      refuse_field(key, R"(of message {} is not read; give a "weight" of 0 or 1)", number);
    }
    return scored;
  }

  json conversation() {
    json& turns = messages();
    if (rules_.conversion == 1) return {{"messages", std::move(turns)}};
    json request = {{"json", record_.text()},
                    {"messages", name("messages")},
                    {"variables", json::object()},
                    {"weights", message_weights},
                    {"ignored", json::array()}};
    for (size_t index = 0; index < turns.size(); ++index) {
      request["scored"].push_back(is_scored(turns[index], index + 1));
    }
    for (const char* variable : template_variables) {
      if (take(variable) != nullptr) request["variables"][variable] = name(variable);
    }
    for (const auto& [field, in_file] : rules_.fields) {
      if (in_file.empty()) request["ignored"].push_back(field);
    }
    return request;
  }

  std::vector<int32_t> ids(const std::string& field) {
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

  /// Empty if the record has none.
  std::vector<bool> mask_of(const std::string& field, size_t length) {
    const json* list = take(field);
    std::vector<bool> bits;
    if (list == nullptr) return bits;
    const bool fits = list->is_array() && list->size() == length;
    if (rules_.conversion == 1) {
      for (size_t index = 0; fits && index < length; ++index) {
        bits.push_back(as_bit((*list)[index]) != false);
      }
      return bits;
    }
    if (!fits)
      refuse(R"("{}" must be a list with a 0 or a 1 for each of {} tokens)", field, length);
    for (const json& item : *list) {
      if (!as_bit(item)) {
        refuse(R"("{}" must hold only 0 and 1, but item {} is {})", field, bits.size() + 1,
               shown(item));
      }
      bits.push_back(*as_bit(item));
    }
    return bits;
  }

  void apply_masks(Sample& sample) {
    for (const char* field : masks) {
      const std::vector<bool> scored = mask_of(field, sample.labels.size());
      for (size_t index = 0; index < scored.size(); ++index) {
        if (!scored[index]) sample.labels[index] = value_names::unscored;
      }
    }
  }

  /// Samples are packed without padding, so this drops the tokens whose attention_mask is 0.
  void remove_padding(Sample& sample) {
    const std::vector<bool> mask = mask_of("attention_mask", sample.tokens.size());
    if (mask.empty()) return;
    const auto unpadded = [&](const std::vector<int32_t>& values) {
      std::vector<int32_t> kept;
      for (size_t index = 0; index < values.size(); ++index) {
        if (mask[index]) kept.push_back(values[index]);
      }
      return kept;
    };
    sample.tokens = unpadded(sample.tokens);
    if (!rules_.encoder_decoder) sample.labels = unpadded(sample.labels);
  }

  void check_length(const std::string& field, int64_t length) const {
    if (length == 0) refuse(R"("{}" is empty; remove the record)", name(field));
    if (length > rules_.seq_len && !rules_.drops_overlong) {
      refuse(
          R"("{}" has {} tokens, more than data.seq_len = {}; raise that, cut the sample, or set )"
          R"(data.overlong = "drop")",
          name(field), length, rules_.seq_len);
    }
  }

  Sample sample() {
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
    if (rules_.conversion > 1) apply_masks(result);
    remove_padding(result);
    check_length("input_ids", std::ssize(result.tokens));
    check_length("labels", std::ssize(result.labels));
    return result;
  }

  std::vector<std::string> used_;  // by the file's names
};

}  // namespace

std::vector<Record> read_record(JsonRecord& record, const SampleRules& rules,
                                const Origin& origin) {
  std::vector<Record> records;
  std::vector<Rewritten> rewritten = rewrite_record(record, rules, origin);
  if (rewritten.empty()) {
    records.push_back(RecordReader(record, rules, origin).read());
    return records;
  }
  // They have our own names.
  SampleRules plain = rules;
  for (const char* field : {"prompt", "completion", "messages"}) plain.fields.erase(field);
  std::erase_if(plain.fields, [](const auto& field) { return !field.second.empty(); });
  for (const Rewritten& each : rewritten) {
    JsonRecord standard{json(each.object), record.line, [&] { return each.object.dump(); }};
    Record& read = records.emplace_back(RecordReader(standard, plain, origin).read());
    read.form = fmt::format(R"("{}")", fmt::join(each.used, R"(" and ")"));
    read.left_out.insert(read.left_out.end(), each.left_out.begin(), each.left_out.end());
    json& content = std::get<json>(read.content);
    if (each.prompt_messages == 0) continue;
    content["prompt_messages"] = each.prompt_messages;
    for (size_t index = 0; index < each.prompt_messages; ++index) content["scored"][index] = false;
  }
  return records;
}

}  // namespace actorpp::data
