#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "actorpp/events.hpp"
#include "actorpp/topology.hpp"
#include "data/python.hpp"
#include "data/record.hpp"

namespace actorpp::data {

/// The tokenizer that `data.tokenizer` means. Nothing is fetched, started or refused until some
/// text needs it, so files of token ids work with any model. Throws InputError.
class Tokenizer {
 public:
  Tokenizer(const Topology& topology, const SampleRules& rules, std::filesystem::path model_folder,
            Notify notify);

  bool is_bytes() const;
  /// Changes with the tokenizer's files, wherever they lie.
  uint64_t identity();
  /// Refuses if the tokenizer is absent or too large, naming the file that needs it.
  void require_for(const std::filesystem::path& file);

  /// Turns every record's texts into a sample, which may be overlong or empty.
  void encode_records(std::vector<Record>& records, const std::filesystem::path& file);
  /// Gives a whole file's tokens, piece by piece. Not for bytes.
  void encode_text_file(const std::filesystem::path& file,
                        const std::function<void(const std::vector<int32_t>&)>& on_piece);

 private:
  const std::filesystem::path& folder();
  Sample encode_bytes(const Record& record, const std::filesystem::path& file) const;

  const Topology& topology_;
  const SampleRules& rules_;
  std::filesystem::path model_folder_;
  Notify notify_;
  std::optional<std::filesystem::path> folder_;
  std::optional<uint64_t> identity_;
  std::unique_ptr<Python> python_;
};

}  // namespace actorpp::data
