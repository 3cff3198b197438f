#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <string>

#include "store/files.hpp"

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

inline constexpr const char* template_folder = "additional_chat_templates";
inline constexpr const char* generation_config = "generation_config.json";

/// The files beside a model's weights and config: the tokenizer, its chat templates and the
/// generation config. Their contents, by path within the folder.
using Companions = std::map<std::string, std::string>;

bool is_companion(const std::filesystem::path& within_folder);
bool has_chat_template(const Companions& companions);

/// An empty `folder` has none. Throws InputError.
Companions read_companions(const std::filesystem::path& folder);
/// Throws RunError.
std::map<std::string, FileDigest> write_companions(const Companions& companions,
                                                   const std::filesystem::path& to);

}  // namespace actorpp
