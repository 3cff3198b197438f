#pragma once

#include <filesystem>
#include <fstream>

#include "actorpp/events.hpp"

namespace actorpp::cli {

/// What `eval --predictions` writes: a line of JSON for each sample.
class PredictionsFile {
 public:
  /// Throws InputError for a path that cannot be written, or that holds another file.
  static void check(const std::filesystem::path& path);

  explicit PredictionsFile(std::filesystem::path path) : path_(std::move(path)) {}
  /// The first one replaces what the file held. Throws RunError.
  void add(const Prediction& prediction);

 private:
  std::filesystem::path path_;
  std::ofstream stream_;
};

}  // namespace actorpp::cli
