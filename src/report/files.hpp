#pragma once

#include <fmt/format.h>

#include <cerrno>
#include <filesystem>
#include <ostream>
#include <system_error>

#include "actorpp/error.hpp"

// What the report keeps in a run's folder.
namespace actorpp::report {

inline constexpr const char* metrics_file = "metrics.jsonl";
inline constexpr const char* profile_file = "profile.json";
inline constexpr const char* page_file = "report.html";
inline constexpr const char* trace_file = "trace.json";
inline constexpr const char* tensorboard_folder = "tensorboard";

/// Flushes, and throws RunError if that or anything before it failed.
inline void flush_or_throw(std::ostream& stream, const std::filesystem::path& file) {
  if (stream.flush()) return;
  throw RunError(
      fmt::format("cannot write {}: {}", file.string(), std::generic_category().message(errno)));
}

}  // namespace actorpp::report
