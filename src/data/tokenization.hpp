#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "actorpp/topology.hpp"

// A run's tokenizer, in the form that its checkpoints and exports carry. These run Python, so only
// one rank calls them. All throw InputError.
namespace actorpp {

/// Raise it when a record would give other tokens, and keep the old rules for old checkpoints.
inline constexpr int newest_conversion = 2;

/// Today, as YYYY-MM-DD.
std::string local_date();

/// Everything beside the topology that decides a text's tokens.
struct Tokenization {
  std::filesystem::path folder;  // empty for bytes, or if there is no tokenizer
  int conversion = newest_conversion;
  std::string template_date = local_date();
  uint64_t first_identity = 0;  // the tokenizer's key in the cache under conversion 1, if known
};

struct SavedTokenizer {
  std::filesystem::path folder;
  std::string problem;  // why `folder` is still the one that was given
  /// Its own bos_token_id, eos_token_id and pad_token_id, and the ids of its added_tokens.
  std::string special_tokens_json = "{}";
};

/// Writes the tokenizer of `folder`, with data.chat_template, to the cache through save_pretrained,
/// such that it loads the same beside a config of `model_type` or beside none. It is first loaded
/// as beside a config of `source_type`, if that is given.
SavedTokenizer save_tokenizer(const Topology& topology, const std::filesystem::path& folder,
                              const std::string& model_type, const std::string& source_type = "");

/// Changes with the tokenizer's files and with `config`, which may choose its class.
uint64_t tokenizer_identity(const std::filesystem::path& folder,
                            const std::filesystem::path& config);

namespace data {
class Python;
}

/// Turns texts into tokens and back, with a Python that stays for as long as it does.
class TextCodec {
 public:
  explicit TextCodec(const Tokenization& tokenization);

  /// With `as_message`, the text is a user's message and goes through the chat template.
  std::vector<int64_t> encode(const std::string& text, bool as_message = false) const;
  std::string decode(const std::vector<int64_t>& tokens, bool with_special_tokens = false) const;

 private:
  std::shared_ptr<data::Python> python_;  // null for bytes
};

}  // namespace actorpp
