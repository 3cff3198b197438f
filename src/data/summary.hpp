#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "data/record.hpp"

namespace actorpp::data {

/// What the user should know of some records. The cache keeps each file's, so every run can say it.
struct Summary {
  struct Form {
    int64_t records = 0;
    std::set<std::string> left_out;
  };

  std::map<std::string, Form> forms;       // by the fields that were read
  std::map<std::string, int64_t> remarks;  // the tokenizer's, by the text that follows "N records"
  std::set<int64_t> end_of_turn_tokens;
  int64_t dropped = 0;

  void add(const Record& record);
  void add(const Summary& other);
  std::vector<std::string> notes() const;

  std::string to_text() const;
  static Summary from_text(const std::string& text);
};

}  // namespace actorpp::data
