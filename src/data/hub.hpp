#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "actorpp/events.hpp"
#include "actorpp/topology.hpp"

// Each of these may run Hugging Face's Python libraries, so only one rank calls them. All throw
// InputError.
namespace actorpp {

/// Config leaves out only the weights.
enum class Fetch { Config, Everything };

/// The folder of `model.source`, downloaded if that is a hub name; empty if there is no source.
std::filesystem::path fetch_model(const Topology& topology, Fetch what, const Notify& notify);

/// The folder of the tokenizer that `data.tokenizer` means; empty for bytes, or if there is none.
std::filesystem::path fetch_tokenizer(const Topology& topology,
                                      const std::filesystem::path& model_folder,
                                      const Notify& notify);

/// Tells the two empty results of `fetch_tokenizer` apart.
bool tokenizes_as_bytes(const Topology& topology);

/// An empty `tokenizer` is bytes.
std::vector<int64_t> encode_prompt(const std::filesystem::path& tokenizer, const std::string& text);
std::string decode_tokens(const std::filesystem::path& tokenizer,
                          const std::vector<int64_t>& tokens);

}  // namespace actorpp
