#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json.hpp>
#include <string>

#include "data/origin.hpp"
#include "store/files.hpp"

namespace actorpp::data {

inline constexpr int64_t max_record_bytes = 64 << 20;
inline constexpr int max_record_depth = 128;

struct JsonRecord {
  nlohmann::json object;              // with its keys sorted
  int64_t line = 0;                   // that it starts on
  std::function<std::string()> text;  // as it is in the file
  int64_t end_byte = 0;
};

/// Visits each object of a JSONL file or of a JSON array, holding only one at a time.
/// Throws InputError.
void for_each_json_record(const InputFile& file, const Origin& origin,
                          const std::function<void(JsonRecord&)>& visit);

}  // namespace actorpp::data
