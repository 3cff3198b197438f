#include "dsl/document.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <optional>
#include <system_error>

#include "actorpp/error.hpp"
#include "actorpp/front_end.hpp"
#include "base/retries.hpp"
#include "dsl/nearest.hpp"

namespace actorpp::dsl {
namespace {

constexpr size_t max_file_mebibytes = 4;
constexpr int max_nesting = 32;

bool from_file(const toml::node& node) { return node.source().path != nullptr; }

/// The offset of the last character of the string that opens at `start`.
size_t end_of_string(std::string_view text, size_t start) {
  const char quote = text[start];
  const std::string triple(3, quote);
  const bool multiline = text.substr(start).starts_with(triple);
  for (size_t at = start + (multiline ? 3 : 1); at < text.size(); ++at) {
    if (quote == '"' && text[at] == '\\') {
      ++at;
    } else if (!multiline && (text[at] == quote || text[at] == '\n')) {
      return at;
    } else if (multiline && text.substr(at).starts_with(triple)) {
      return std::min(text.find_first_not_of(quote, at), text.size()) - 1;
    }
  }
  return text.size();
}

/// The line on which brackets or a dotted key go too deep. toml++ recurses once for each part of a
/// key, without a limit, so this must be known before it parses.
std::optional<int64_t> overnested_line(std::string_view text) {
  int brackets = 0;
  int dots = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char character = text[at];
    if (character == '"' || character == '\'') at = end_of_string(text, at);
    if (character == '#') at = std::min(text.find('\n', at), text.size()) - 1;
    if (character == '[' || character == '{') ++brackets;
    if (character == ']' || character == '}') --brackets;
    if (character == '.') ++dots;
    if (character == '=' || character == ',' || character == '\n') dots = 0;
    if (std::max(brackets, dots) > max_nesting) {
      return 1 + std::ranges::count(text.substr(0, at), '\n');
    }
  }
  return std::nullopt;
}

std::string_view line_of(std::string_view text, size_t number) {
  for (; number > 1; --number) text.remove_prefix(std::min(text.find('\n'), text.size() - 1) + 1);
  return trimmed(text.substr(0, text.find('\n')));
}

std::string syntax_problem(const toml::parse_error& error, std::string_view line) {
  std::string_view cause = error.description();
  if (cause.find("utf-8") != std::string_view::npos) {
    return "this is not UTF-8 text; save the file as UTF-8";
  }
  if (line.find('\r') != std::string_view::npos) {
    return "lines end in CR alone; save the file with LF or CRLF line endings";
  }
  if (cause.starts_with("Error while parsing")) cause.remove_prefix(cause.find(": ") + 2);
  const std::string_view cure =
      cause.find("redefine") != std::string_view::npos
          ? "Give each table and each key once"
          : R"(TOML lines look like [table], key = "text", key = 0.5, key = true and key = [1, 2])";
  return fmt::format("cannot read `{}`: {}. {}", excerpt(line), excerpt(cause), cure);
}

toml::table parse_file(std::string_view text, const std::string& name) {
  if (text.find('\0') != std::string_view::npos) {
    throw InputError(name + ":1: this is UTF-16 or binary; save the topology as UTF-8 text");
  }
  if (const auto line = overnested_line(text)) {
    throw InputError(fmt::format("{}:{}: nested more than {} deep; flatten this key or value", name,
                                 *line, max_nesting));
  }
  try {
    return toml::parse(text, std::string_view("file"));
  } catch (const toml::parse_error& error) {
    const size_t line = error.source().begin.line;
    throw InputError(
        fmt::format("{}:{}: {}", name, line, syntax_problem(error, line_of(text, line))));
  }
}

/// `text` with each number outside quotes in TOML's spelling, which has no 08 and no .5.
std::string with_plain_numbers(std::string_view text) {
  std::string plain;
  for (size_t at = 0; at < text.size();) {
    const size_t end = text[at] == '"' || text[at] == '\''
                           ? end_of_string(text, at) + 1
                           : std::max(at + 1, text.find_first_of("[]{},= \t\"'", at));
    const std::string_view word = text.substr(at, end - at);
    plain += plain_decimal(word).value_or(std::string(word));
    at = end;
  }
  return plain;
}

/// A table whose one key, "value", holds what `typed` means. Empty for a broken list, table or
/// quotation, which is surely no bare word.
std::optional<toml::table> parse_value(std::string_view typed) {
  const std::string lower = lower_case(typed);
  if (lower == "true" || lower == "false") return toml::table{{"value", lower == "true"}};
  try {
    if (!overnested_line(typed)) {
      toml::table holder = toml::parse("value = " + with_plain_numbers(typed));
      if (holder.size() == 1) return holder;
    }
  } catch (const toml::parse_error&) {  // NOLINT(bugprone-empty-catch): then it is a bare word
  }
  if (typed.find_first_of("[{\"'") == 0) return std::nullopt;
  return toml::table{{"value", typed}};
}

}  // namespace

Document::Document(std::string_view text, const std::filesystem::path& file,
                   const std::vector<std::string>& overrides)
    : file_(file), root_(parse_file(text, file.string())) {
  for (const std::string& assignment : overrides) apply(assignment);
  if (typed("train.steps") != nullptr) drop_from_file("train", "epochs");
  if (typed("train.epochs") != nullptr) drop_from_file("train", "steps");
  if (typed("pipeline.chunks") != nullptr) drop_from_file("pipeline", "microbatch_size");
  if (typed("pipeline.microbatch_size") != nullptr) drop_from_file("pipeline", "chunks");
  if (typed("optimizer.warmup_steps") != nullptr) drop_from_file("optimizer", "warmup_ratio");
  if (typed("optimizer.warmup_ratio") != nullptr) drop_from_file("optimizer", "warmup_steps");
  if (typed("data.eval") != nullptr) drop_from_file("data", "eval_fraction");
  if (typed("data.eval_fraction") != nullptr && root_["data"]["eval_fraction"].value_or(0.0) > 0) {
    drop_from_file("data", "eval");
  }
}

std::string Document::origin(const toml::node& node) const {
  return from_file(node) ? fmt::format("{}:{}", file_.string(), node.source().begin.line) : "--set";
}

std::filesystem::path Document::folder(const toml::node& node) const {
  std::filesystem::path working = std::filesystem::current_path();
  if (!from_file(node)) return working;
  // Links are followed so that ".." leads where it does in a shell.
  std::error_code error;
  const std::filesystem::path named = (working / file_).parent_path();
  const std::filesystem::path real = std::filesystem::weakly_canonical(named, error);
  return error ? named : real;
}

const std::string* Document::typed(const std::string& key) const {
  const auto found = typed_.find(key);
  return found == typed_.end() ? nullptr : &found->second;
}

void Document::apply(const std::string& assignment) {
  const auto refusal = [&](std::string_view problem) {
    return InputError(fmt::format("--set {}: {}", excerpt(assignment), problem));
  };
  const size_t equals = assignment.find('=');
  const std::string key(trimmed(std::string_view(assignment).substr(0, equals)));
  if (equals == std::string::npos || key.empty() || std::ranges::count(key, '.') > max_nesting) {
    throw refusal("write table.key=VALUE, such as --set pipeline.stages=4");
  }
  const std::string_view value = trimmed(std::string_view(assignment).substr(equals + 1));
  std::optional<toml::table> holder = parse_value(value);
  if (!holder) {
    throw refusal(R"(the value is not TOML. Close every bracket, and keep the shell from taking )"
                  R"(quotes: --set 'data.train=["a.txt", "b.txt"]')");
  }

  toml::table* table = &root_;
  std::string_view rest = key;
  for (size_t dot = rest.find('.'); dot != std::string_view::npos; dot = rest.find('.')) {
    table = table->emplace<toml::table>(rest.substr(0, dot)).first->second.as_table();
    if (table == nullptr) {
      throw refusal(fmt::format("{} is not a table; set it whole", excerpt(rest.substr(0, dot))));
    }
    rest.remove_prefix(dot + 1);
  }
  table->insert_or_assign(rest, std::move(*holder->get("value")));
  typed_[key] = value;
}

void Document::drop_from_file(std::string_view table, std::string_view key) {
  const toml::node* node = root_[table][key].node();
  if (node != nullptr && from_file(*node)) root_[table].as_table()->erase(key);
}

std::string read_topology_file(const std::filesystem::path& file) {
  std::error_code ignored;
  if (std::filesystem::is_directory(file, ignored)) {
    throw InputError(file.string() + ": this is a folder; name a topology file (.toml)");
  }
  const auto text = read_start(file, (max_file_mebibytes << 20) + 1);
  if (!text) {
    throw InputError(fmt::format("{}: cannot open the topology: {}. Check the path", file.string(),
                                 std::generic_category().message(errno)));
  }
  if (text->size() > max_file_mebibytes << 20) {
    throw InputError(fmt::format("{}: a topology is at most {} MiB; is this the right file?",
                                 file.string(), max_file_mebibytes));
  }
  return *text;
}

}  // namespace actorpp::dsl
