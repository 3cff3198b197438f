#include "data/record_forms.hpp"

#include <algorithm>
#include <map>

#include "data/record_fields.hpp"
#include "dsl/nearest.hpp"

namespace actorpp::data {
namespace {

using Ordered = nlohmann::ordered_json;

Ordered message_of(const char* role, const std::string& content) {
  return {{"role", role}, {"content", content}};
}

bool is_other_message(const nlohmann::json& message) {
  return message.is_object() && ((message.contains("from") && !message.contains("role")) ||
                                 (message.contains("content") && message["content"].is_array()));
}

class Rewriter : RecordFields {
 public:
  using RecordFields::RecordFields;

  std::vector<Rewritten> rewrite() {
    if (rules_.pairs) return preference();
    const std::string kind = form();
    const bool names_alpaca = renamed("instruction") || renamed("output");
    // The original Alpaca has its records as "text" too, which is in no chat template.
    const bool beside_text =
        kind == "text" && !renamed(kind) && rules_.templates_pairs && find("output") != nullptr;
    if (find("instruction") != nullptr && (kind.empty() || names_alpaca || beside_text))
      return {alpaca()};
    if (kind == "messages" && find(kind) != nullptr && find(kind)->is_array() &&
        std::ranges::any_of(*find(kind), is_other_message)) {
      return {sharegpt("messages")};
    }
    if (kind == "completion" && find(kind) != nullptr && find("prompt") != nullptr &&
        (rules_.templates_pairs || find(kind)->is_array() || find("prompt")->is_array())) {
      const Ordered prompt = take("prompt");
      return {exchange(prompt, take("completion"), "completion")};
    }
    if (!kind.empty()) return {};
    for (const char* field : {"conversations", "conversation"}) {
      if (find(field) != nullptr) return {sharegpt(field)};
    }
    if (find("chosen") != nullptr && find("rejected") != nullptr) {
      refuse(
          R"(this is a preference pair; set train.objective = "dpo", or learn its better answer )"
          R"(with data.fields = {{ completion = "chosen" }})");
    }
    return {};
  }

 private:
  /// Null if it is absent.
  Ordered take(const std::string& field) {
    if (find(field) == nullptr) return {};
    if (rest_.is_null()) rest_ = Ordered::parse(record_.text());
    if (std::ranges::count(used_, name(field)) == 0) used_.push_back(name(field));
    return rest_[name(field)];
  }

  Ordered require(const std::string& field) {
    if (find(field) == nullptr) refuse_missing('"' + name(field) + '"');
    return take(field);
  }

  /// Empty if it is absent.
  std::string text(const std::string& field) {
    const Ordered value = take(field);
    if (value.is_null()) return "";
    if (!value.is_string())
      refuse(R"("{}" must be a string, but is {})", name(field), shown(*find(field)));
    return value;
  }

  Rewritten result(const Ordered& fields, size_t prompt_messages = 0) const {
    Rewritten made{rest_, prompt_messages, used_};
    for (const std::string& field : used_) made.object.erase(field);
    for (const char* field : {"input_ids", "messages", "prompt", "completion", "text"}) {
      if (!made.object.value(field, Ordered()).is_null() && !ignored(field))
        made.left_out.emplace_back(field);
      made.object.erase(field);
    }
    made.object.update(fields);
    return made;
  }

  std::string joined_parts(const Ordered& parts, size_t number) const {
    std::string joined;
    for (const Ordered& part : parts) {
      const Ordered own = part.is_object() ? part.value("text", Ordered()) : part;
      if (!own.is_string() || (part.is_object() && part.value("type", Ordered("text")) != "text")) {
        refuse(
            R"(message {} has a part that is not {{"type": "text", "text": "..."}}, and only text )"
            "is trained on",
            number);
      }
      joined += own.get<std::string>();
    }
    return joined;
  }

  void rename_sharegpt(Ordered& message, size_t number) const {
    static const std::map<std::string, std::string> roles = {
        {"assistant", "assistant"}, {"bard", "assistant"}, {"bing", "assistant"},
        {"chatgpt", "assistant"},   {"gpt", "assistant"},  {"model", "assistant"},
        {"human", "user"},          {"user", "user"},      {"system", "system"},
        {"observation", "tool"},    {"tool", "tool"}};
    const Ordered from = message["from"];
    const auto role = roles.find(from.is_string() ? lower_case(from.get<std::string>()) : "");
    if (role == roles.end()) {
      refuse(R"(message {} is from {}; use "human", "gpt", "system" or "tool")", number,
             shown(json(from)));
    }
    Ordered renamed = {{"role", role->second}, {"content", message.value("value", Ordered())}};
    message.erase("from");
    message.erase("value");
    message.erase("content");
    renamed.update(message);
    message = std::move(renamed);
  }

  /// A string becomes one message of that role.
  Ordered messages_of(Ordered given, const char* role, const std::string& field) const {
    if (given.is_string()) return Ordered::array({message_of(role, given)});
    if (given.is_object()) given = Ordered::array({given});
    if (!given.is_array()) {
      refuse(R"("{}" must be a string or a list of messages, but is {})", name(field),
             shown(json(given)));
    }
    for (size_t index = 0; index < given.size(); ++index) {
      Ordered& message = given[index];
      if (!message.is_object()) continue;
      if (message.contains("from") && !message.contains("role"))
        rename_sharegpt(message, index + 1);
      if (message.value("content", Ordered()).is_array()) {
        message["content"] = joined_parts(message["content"], index + 1);
      }
    }
    return given;
  }

  static bool has_role(const Ordered& message, const char* role) {
    const Ordered own = message.is_object() ? message.value("role", Ordered()) : Ordered();
    return own.is_string() && lower_case(own.get<std::string>()) == role;
  }

  void add_system(Ordered& messages) {
    if (!messages.empty() && has_role(messages.front(), "system")) return;
    const std::string system = text("system");
    if (!system.empty()) messages.insert(messages.begin(), message_of("system", system));
  }

  Rewritten sharegpt(const std::string& field) {
    if (!find(field)->is_array()) {
      refuse(R"("{}" must be a list of messages, but is {})", name(field), shown(*find(field)));
    }
    Ordered messages = messages_of(take(field), "user", field);
    add_system(messages);
    return result({{"messages", std::move(messages)}});
  }

  void refuse_unread_context(const Ordered& prompt) const {
    for (const char* field : {"input", "instruction", "context", "system_prompt"}) {
      const auto found = object_.find(field);
      if (found == object_.end() || !found->is_string() || ignored(field)) continue;
      const std::string quoted = found->dump();
      const bool is_read =
          std::ranges::count(used_, field) > 0 ||
          prompt.dump().find(quoted.substr(1, quoted.size() - 2)) != std::string::npos;
      if (is_read) continue;
      refuse(R"("{0}" would be left out of the prompt; name it in data.fields as Alpaca's "input" )"
             R"(or as "system", or set data.ignore_fields = ["{0}"])",
             field);
    }
  }

  Rewritten exchange(const Ordered& prompt, const Ordered& answer, const std::string& field) {
    Ordered messages = messages_of(prompt, "user", "prompt");
    add_system(messages);
    refuse_unread_context(messages);
    const size_t asked = messages.size();
    const Ordered answers = messages_of(answer, "assistant", field);
    if (std::ranges::none_of(answers,
                             [](const Ordered& each) { return has_role(each, "assistant"); })) {
      refuse(R"("{}" has no message with the role "assistant", so there is nothing to learn)",
             name(field));
    }
    messages.insert(messages.end(), answers.begin(), answers.end());
    return result({{"messages", std::move(messages)}}, asked);
  }

  Rewritten alpaca() {
    const std::string instruction = text("instruction");
    const std::string input = text("input");
    require("output");
    const std::string output = text("output");
    if (!rules_.templates_alpaca) {
      const std::string system = text("system");
      const std::string prompt = fmt::format("{}### Instruction:\n{}\n\n{}### Response:\n",
                                             system.empty() ? "" : system + "\n\n", instruction,
                                             input.empty() ? "" : "### Input:\n" + input + "\n\n");
      return result({{"prompt", prompt}, {"completion", output}});
    }
    Ordered asked = Ordered::array();
    for (const Ordered& turn : take("history")) {
      if (!turn.is_array() || turn.size() != 2 || !turn[0].is_string() || !turn[1].is_string()) {
        refuse(R"("history" must be a list of [question, answer] pairs of strings)");
      }
      asked.push_back(message_of("user", turn[0]));
      asked.push_back(message_of("assistant", turn[1]));
    }
    asked.push_back(message_of("user", input.empty() ? instruction : instruction + "\n\n" + input));
    return exchange(asked, output, "output");
  }

  /// Moves what two texts start with to `prompt`, but for a last space, as TRL does.
  static void split_texts(Ordered& prompt, Ordered& chosen, Ordered& rejected) {
    const std::string first = chosen;
    const std::string second = rejected;
    size_t shared = std::ranges::mismatch(first, second).in1 - first.begin();
    while (shared > 0 && (first[shared] & 0xC0) == 0x80) --shared;  // within a character
    if (shared > 0 && first[shared - 1] == ' ') --shared;
    prompt = first.substr(0, shared);
    chosen = first.substr(shared);
    rejected = second.substr(shared);
  }

  /// Likewise for whole conversations. Each keeps its last message.
  static void split_messages(Ordered& prompt, Ordered& chosen, Ordered& rejected) {
    prompt = Ordered::array();
    while (chosen.size() > 1 && rejected.size() > 1 && chosen.front() == rejected.front()) {
      prompt.push_back(chosen.front());
      chosen.erase(0);
      rejected.erase(0);
    }
  }

  std::vector<Rewritten> preference() {
    Ordered prompt = take(
        find("prompt") == nullptr && find("conversations") != nullptr ? "conversations" : "prompt");
    Ordered chosen = require("chosen");
    Ordered rejected = require("rejected");
    if (chosen.is_string() && rejected.is_string() && prompt.is_null())
      split_texts(prompt, chosen, rejected);
    if (chosen.is_string() && rejected.is_string() && prompt.is_string() &&
        !rules_.templates_pairs) {
      if (prompt.get<std::string>().empty()) {
        refuse(R"(the pair has no prompt; give "{}", or name its field in data.fields)",
               name("prompt"));
      }
      return {result({{"prompt", prompt}, {"completion", chosen}}),
              result({{"prompt", prompt}, {"completion", rejected}})};
    }
    chosen = messages_of(chosen, "assistant", "chosen");
    rejected = messages_of(rejected, "assistant", "rejected");
    const bool repeats_prompt = !chosen.empty() && !has_role(chosen.front(), "assistant");
    if (prompt.is_null() || (repeats_prompt && !prompt.is_array()))
      split_messages(prompt, chosen, rejected);
    if (prompt.empty())
      refuse(R"(the two conversations share no first message, and there is no "{}")",
             name("prompt"));
    return {exchange(prompt, chosen, "chosen"), exchange(prompt, rejected, "rejected")};
  }

  Ordered rest_;  // the whole record, once a field is taken
  std::vector<std::string> used_;
};

}  // namespace

std::vector<Rewritten> rewrite_record(JsonRecord& record, const SampleRules& rules,
                                      const Origin& origin) {
  if (rules.conversion == 1) return {};
  return Rewriter(record, rules, origin).rewrite();
}

}  // namespace actorpp::data
