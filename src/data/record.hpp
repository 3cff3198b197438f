#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <variant>

#include "data/part.hpp"

namespace actorpp::data {

/// Everything but the tokenizer that decides what a file's samples are.
struct SampleRules {
  int64_t seq_len = 0;
  int64_t vocab_size = 0;
  bool encoder_decoder = false;
  std::map<std::string, std::string> fields;  // our name -> the file's name
};

/// A checked record. One that is still to be tokenized is {"text"}, {"prompt", "completion"} or
/// {"messages"}, under those names and with no other field.
struct Record {
  int64_t line = 0;
  std::variant<Sample, nlohmann::json> content;
};

/// Throws InputError, by file and line.
Record read_record(nlohmann::json& object, const SampleRules& rules,
                   const std::filesystem::path& file, int64_t line);

}  // namespace actorpp::data
