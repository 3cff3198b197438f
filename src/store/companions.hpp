#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <string>

#include "store/files.hpp"
#include "store/model_folder.hpp"

namespace actorpp {

/// The files of a Hugging Face folder that may belong to its tokenizer.
inline constexpr std::array tokenizer_files = {"tokenizer.json",
                                               "tokenizer_config.json",
                                               "special_tokens_map.json",
                                               "added_tokens.json",
                                               "vocab.json",
                                               "vocab.txt",
                                               "merges.txt",
                                               "tokenizer.model",
                                               "sentencepiece.bpe.model",
                                               "spiece.model",
                                               "chat_template.jinja",
                                               "chat_template.json"};

/// Copies the tokenizer, its chat templates and the generation config, and says what it wrote, by
/// path within `to`. Links, as in the hub's cache, become files. Throws RunError.
std::map<std::string, FileDigest> copy_companions(const ExportSources& sources,
                                                  const std::filesystem::path& to);

}  // namespace actorpp
