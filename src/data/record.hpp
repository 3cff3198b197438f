#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <variant>
#include <vector>

#include "data/json_records.hpp"
#include "data/part.hpp"
#include "data/tokenization.hpp"

namespace actorpp::data {

/// Everything but the tokenizer that decides what a file's samples are.
struct SampleRules {
  int64_t seq_len = 0;
  int64_t vocab_size = 0;
  bool encoder_decoder = false;
  std::map<std::string, std::string> fields;  // our name -> the file's; empty to leave it out
  int conversion = newest_conversion;
  bool pairs = false;  // each record is a chosen sequence and a rejected one
  bool drops_overlong = false;
  bool templates_pairs = false;  // a prompt and a completion become a conversation
  bool templates_alpaca = false;
};

/// A checked record. One that is still to be tokenized is {"text"}, {"prompt", "completion"} or
/// {"messages"}, as the data script takes them.
struct Record {
  int64_t line = 0;
  std::variant<Sample, nlohmann::json> content;
  std::string form;                   // the fields that were read, for the user
  std::vector<std::string> left_out;  // the others
};

/// One, or with `rules.pairs` two. Throws InputError, by file and line.
std::vector<Record> read_record(JsonRecord& record, const SampleRules& rules, const Origin& origin);

}  // namespace actorpp::data
