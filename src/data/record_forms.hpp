#pragma once

#include <nlohmann/json.hpp>

#include "data/record.hpp"

namespace actorpp::data {

/// A record as "messages" of strings, or as a "prompt" and a "completion", beside its other fields.
struct Rewritten {
  nlohmann::ordered_json object;  // a chat template sees its keys in their order
  size_t prompt_messages = 0;     // if any: all that the template adds after these is scored
  std::vector<std::string> used;  // the file's fields that it was made of
  std::vector<std::string> left_out;
};

/// Of Alpaca's and ShareGPT's records, and of those with lists of messages or of text parts. A
/// preference pair gives two, and a record that needs no rewriting none. Throws InputError.
std::vector<Rewritten> rewrite_record(JsonRecord& record, const SampleRules& rules,
                                      const Origin& origin);

}  // namespace actorpp::data
