#include "cli/predictions_file.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "actorpp/error.hpp"

namespace actorpp::cli {

void PredictionsFile::check(const std::filesystem::path& path) {
  const auto refuse = [&](const std::string& problem) {
    throw InputError(
        fmt::format("--predictions: {:?} {}; name another file", path.string(), problem));
  };
  if (path.empty()) refuse("is no name");
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) refuse("is a folder");
  const std::filesystem::path folder = std::filesystem::absolute(path).parent_path() / ".";
  if (access((std::filesystem::exists(path, ignored) ? path : folder).c_str(), W_OK) != 0) {
    refuse("cannot be written: " + std::generic_category().message(errno));
  }
  if (!std::filesystem::is_regular_file(path, ignored)) return;
  std::string start(256, ' ');
  const auto length = std::ifstream(path).read(start.data(), std::ssize(start)).gcount();
  if (length > 0 && !start.starts_with(R"({"index":0,"loss":)")) {
    refuse("exists, and holds no predictions");
  }
}

void PredictionsFile::add(const Prediction& prediction) {
  if (!stream_.is_open()) stream_.open(path_);
  const nlohmann::ordered_json line = {{"index", prediction.index},
                                       {"loss", prediction.loss},
                                       {"labels", prediction.labels},
                                       {"predictions", prediction.predictions}};
  if (stream_ << line << '\n' << std::flush) return;
  throw RunError(
      fmt::format("cannot write {}: {}", path_.string(), std::generic_category().message(errno)));
}

}  // namespace actorpp::cli
