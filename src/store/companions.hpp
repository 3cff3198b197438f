#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "store/files.hpp"
#include "store/model_folder.hpp"

namespace actorpp {

/// Copies the tokenizer, its chat templates and the generation config, and says what it wrote, by
/// path within `to`. Links, as in the hub's cache, become files. Throws RunError.
std::map<std::string, FileDigest> copy_companions(const ExportSources& sources,
                                                  const std::filesystem::path& to);

}  // namespace actorpp
