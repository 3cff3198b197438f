#include "spec/config.hpp"

#include <fmt/format.h>

#include <cmath>
#include <ranges>
#include <utility>

#include "actorpp/error.hpp"
#include "base/retries.hpp"
#include "dsl/nearest.hpp"

namespace actorpp {
namespace {

using nlohmann::json;

constexpr uintmax_t max_file_bytes = 16 << 20;
constexpr int max_depth = 64;
const std::string table_name = "model.config";

const json& lookup(const json& table, const std::string& key) {
  static const json absent;
  const size_t dot = key.find('.');
  const auto found = table.find(key.substr(0, dot));
  if (found == table.end()) return absent;
  return dot == std::string::npos ? *found : lookup(*found, key.substr(dot + 1));
}

/// The keys of the language model within a multimodal one.
json language_model_of(const json& whole) {
  json text = whole.at("text_config");
  if (const json& type = lookup(whole, "model_type"); type.is_string()) {
    text.emplace("model_type", type.get<std::string>() + "_text");
  }
  for (const char* key :
       {"tie_word_embeddings", "quantization_config", "bos_token_id", "eos_token_id"}) {
    if (!lookup(whole, key).is_null()) text[key] = whole[key];
  }
  return text;
}

}  // namespace

json read_json_object(const std::filesystem::path& file) {
  const auto refusal = [&](const std::string& problem) {
    return InputError(fmt::format("{}: {}", file.string(), problem));
  };
  std::error_code error;
  const uintmax_t bytes = std::filesystem::file_size(file, error);
  if (error) throw refusal("cannot be read: " + error.message());
  if (bytes > max_file_bytes) throw refusal("is above the 16 MiB that a config may have");
  const auto text = read_start(file, max_file_bytes);
  if (!text) throw refusal("cannot be opened; check its permissions");
  try {
    json object = json::parse(*text, [&](int depth, json::parse_event_t, json&) {
      if (depth > max_depth) throw refusal(fmt::format("nests more than {} deep", max_depth));
      return true;
    });
    if (!object.is_object()) throw refusal("must hold one JSON object");
    return object;
  } catch (const json::exception& problem) {
    const std::string message = problem.what();
    throw refusal("is not valid JSON:" + message.substr(message.find(']') + 1));
  }
}

Config::Config(const Topology& topology, const std::filesystem::path& folder)
    : topology_(topology), overrides_(json::parse(topology.model.config_json)) {
  if (!folder.empty()) {
    file_ = folder / "config.json";
    values_ = given_ = read_json_object(file_);
    if (lookup(values_, "text_config").is_object()) values_ = language_model_of(values_);
  }
  for (json* each : {&values_, &given_}) each->update(overrides_, /*merge_objects=*/true);
}

const json& Config::value(const std::string& key) {
  known_.insert(key);
  return lookup(values_, key);
}

bool Config::has(const std::string& key) { return !value(key).is_null(); }

bool Config::overridden(const std::string& key) const { return !lookup(overrides_, key).is_null(); }

template <class Test>
const json& Config::checked(const std::string& key, const Test& test, const std::string& rule) {
  const json& given = value(key);
  if (!given.is_null() && !test(given)) {
    refuse(key, fmt::format("must be {}, not {}", rule, excerpt(given.dump())));
  }
  return given;
}

template <class Type>
Type Config::keep_as(const std::string& key, Type value) {
  json* place = &values_;
  for (const auto name : std::views::split(key, '.')) {
    place = &(*place)[std::string(name.begin(), name.end())];
  }
  *place = value;
  return value;
}

int64_t Config::integer(const std::string& key, int64_t fallback, int64_t least, int64_t most) {
  const auto fits = [&](const json& given) {
    return given.is_number_integer() && given.get<double>() >= static_cast<double>(least) &&
           given.get<double>() <= static_cast<double>(most);
  };
  const json& given = checked(key, fits, fmt::format("a whole number from {} to {}", least, most));
  return given.is_null() ? fallback : given.get<int64_t>();
}

int64_t Config::size(const std::string& key, int64_t fallback, int64_t most) {
  return integer(key, fallback, 1, most);
}

int64_t Config::size_or_none(const std::string& key, int64_t fallback, int64_t most) {
  const int64_t given = integer(key, values_.contains(key) ? 0 : fallback, 0, most);
  values_[key] = given == 0 ? json() : json(given);
  return given;
}

std::vector<float> Config::factors(const std::string& key, int64_t count) {
  const auto is_factor = [](const json& each) { return each.is_number() && each > 0; };
  const auto fits = [&](const json& given) {
    return given.is_array() && std::ssize(given) == count && std::ranges::all_of(given, is_factor);
  };
  const std::string rule = fmt::format("a list of {} numbers above 0", count);
  const json& given = checked(key, fits, rule);
  if (given.is_null()) refuse(key, "is missing; give " + rule);
  return given.get<std::vector<float>>();
}

double Config::non_negative(const std::string& key, double fallback) {
  const auto fits = [](const json& given) { return given.is_number() && given.get<double>() >= 0; };
  const json& given = checked(key, fits, "a number, at least 0");
  return given.is_null() ? fallback : keep_as(key, given.get<double>());
}

double Config::positive(const std::string& key, std::optional<double> fallback) {
  const auto fits = [](const json& given) { return given.is_number() && given.get<double>() > 0; };
  const json& given = checked(key, fits, "a number above 0");
  if (!given.is_null()) return keep_as(key, given.get<double>());
  if (!fallback) refuse(key, "is missing; give a number above 0");
  return *fallback;
}

double Config::probability(const std::string& key, double fallback) {
  const auto fits = [](const json& given) {
    return given.is_number() && given.get<double>() >= 0 && given.get<double>() < 1;
  };
  const json& given = checked(key, fits, "a number, at least 0 and below 1");
  return given.is_null() ? fallback : given.get<double>();
}

bool Config::flag(const std::string& key, bool fallback) {
  const json& given = checked(key, std::mem_fn(&json::is_boolean), "true or false");
  return given.is_null() ? fallback : given.get<bool>();
}

std::string Config::text(const std::string& key, const std::string& fallback) {
  const json& given = checked(key, std::mem_fn(&json::is_string), "a string");
  return given.is_null() ? fallback : given.get<std::string>();
}

void Config::allow(std::initializer_list<const char*> keys) {
  known_.insert(keys.begin(), keys.end());
}

void Config::allow_flags(std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (value(key) == 0 || value(key) == 1) keep_as(key, value(key) == 1);
    flag(key, false);
  }
}

void Config::allow_integers(std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    const json& given = value(key);
    if (given.is_number_float() && std::abs(given.get<double>()) < INT32_MAX &&
        given == given.get<int64_t>()) {
      keep_as(key, given.get<int64_t>());
    }
    integer(key, 0, INT32_MIN, INT32_MAX);
  }
}

void Config::rename(const std::string& alias, const std::string& key) {
  if (overridden(alias) && overridden(key)) {
    refuse(alias, fmt::format("is another name for {}; give only one of them", key));
  }
  if (has(alias) && !overridden(key)) values_[key] = values_[alias];
  if (overridden(alias)) aliases_[key] = alias;
  values_.erase(alias);
}

void Config::set(const std::string& key, json value) { values_[key] = std::move(value); }

void Config::set_default(const std::string& key, json value) {
  known_.insert(key);
  values_.emplace(key, std::move(value));
}

void Config::set_defaults(std::string_view object) {
  const json defaults = json::parse(object);
  for (const auto& [key, value] : defaults.items()) set_default(key, value);
}

void Config::require(const std::string& key, const json& supported) {
  if (!has(key) || value(key) == supported) return;
  refuse(key,
         fmt::format("only {} is supported, not {}", supported.dump(), excerpt(value(key).dump())));
}

void Config::erase(const std::string& key) { values_.erase(key); }

void Config::refuse(const std::string& key, const std::string& problem) const {
  if (const auto alias = aliases_.find(key); alias != aliases_.end())
    refuse(alias->second, problem);
  if (overridden(key)) topology_.refuse(table_name + "." + key, problem);
  const size_t dot = key.find('.');
  if (dot != std::string::npos && lookup(values_, key).is_null()) {
    refuse(key.substr(0, dot), key.substr(dot + 1) + ": " + problem);
  }
  if (file_.empty()) topology_.refuse(table_name, key + ": " + problem);
  throw InputError(fmt::format("{}: {}: {}", file_.string(), key, problem));
}

void Config::refuse_unknown_keys() {
  // A saved config comes back here whole, with its source's own keys. Those have no origin.
  const auto check = [&](const std::string& key) {
    if (known_.contains(key) || !topology_.origins.contains(table_name + "." + key)) return;
    const auto nearest = nearest_name(key, {known_.begin(), known_.end()});
    topology_.refuse(
        table_name + "." + key,
        fmt::format("this {} model has no such key; {}", text("model_type", ""),
                    nearest ? "did you mean " + *nearest + "?" : "docs/models.md lists its keys"));
  };
  for (const auto& [key, given] : overrides_.items()) {
    check(key);
    const auto inner = known_.lower_bound(key + ".");
    if (!given.is_object() || inner == known_.end() || !inner->starts_with(key + ".")) continue;
    for (const auto& entry : given.items()) check(key + "." + entry.key());
  }
}

std::string Config::dump() const { return values_.dump(2); }

}  // namespace actorpp
