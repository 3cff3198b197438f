#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "actorpp/events.hpp"
#include "actorpp/topology.hpp"
#include "data/python.hpp"
#include "data/record.hpp"
#include "data/summary.hpp"

namespace actorpp::data {

/// Nothing is started or refused until some text needs it, so files of token ids work with any
/// model. Throws InputError.
class Tokenizer {
 public:
  Tokenizer(const Topology& topology, const SampleRules& rules, Tokenization tokenization,
            Notify notify);

  bool is_bytes() const;
  /// A hash of the tokenizer's files, and of the date if a chat template prints it.
  uint64_t identity();
  /// Refuses if the tokenizer is absent or too large, naming the file that needs it.
  void require_for(const std::string& file);

  /// Takes one file's batches of samples, in their order. A sample may be overlong or empty.
  struct Receiver {
    const Origin& origin;
    Summary& summary;
    std::function<void(std::vector<Sample>)> take;
  };

  /// Starts turning the records into samples. Once there have been many, every core has a batch.
  void encode_records(std::vector<Record> records, const Receiver& receiver);
  void finish_records(const Receiver& receiver);

  /// Gives a whole file's tokens, piece by piece, with the share of it that is done. Not for bytes.
  void encode_text_file(const std::filesystem::path& file, const std::string& name,
                        const std::function<void(const std::vector<int32_t>&, double)>& on_piece);

 private:
  struct Batch {
    std::vector<Record> records;
    Python* python = nullptr;  // that has their texts, if there are any
  };

  Sample encode_bytes(const Record& record, const Origin& origin) const;
  int64_t start_pythons(size_t count);
  void finish_oldest(const Receiver& receiver);

  const Topology& topology_;
  const SampleRules& rules_;
  Tokenization tokenization_;
  Notify notify_;
  std::optional<uint64_t> identity_;
  std::vector<std::unique_ptr<Python>> pythons_;
  std::vector<Python*> idle_;
  std::deque<Batch> under_way_;
  int64_t batches_ = 0;
};

}  // namespace actorpp::data
