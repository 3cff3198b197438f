#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json.hpp>
#include <string>

#include "store/files.hpp"

namespace actorpp::data {

inline constexpr int64_t max_record_bytes = 64 << 20;

/// Visits each object of a JSONL file or of a JSON array, with the line that it starts on, holding
/// only one at a time. Throws InputError.
void for_each_json_record(const InputFile& file,
                          const std::function<void(nlohmann::json& record, int64_t line)>& visit);

/// Throws an InputError "FILE:LINE: problem".
[[noreturn]] void refuse_line(const std::filesystem::path& file, int64_t line,
                              const std::string& problem);

}  // namespace actorpp::data
