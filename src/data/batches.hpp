#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "actorpp/events.hpp"
#include "actorpp/topology.hpp"
#include "data/microbatch.hpp"
#include "data/sample_source.hpp"
#include "data/tokenization.hpp"
#include "spec/model_spec.hpp"

namespace actorpp {

bool has_data(const Topology::Data& data, DataUse use);

/// Opens none of the files that the topology names. Throws InputError if one is missing.
void require_data_files(const Topology& topology, DataUse use);

/// Checks every record, and tokenizes into the cache where that is needed. One rank calls it and
/// hands the others the result, which they pass to Batches. Throws InputError.
std::string prepare_samples(const Topology& topology, DataUse use, const ModelSpec& model,
                            const Tokenization& tokenization, const Notify& notify);
/// The same, with the tokenizer that a new run would have.
std::string prepare_data(const Topology& topology, DataUse use, const ModelSpec& model,
                         const std::filesystem::path& model_folder, const Notify& notify);

/// The tokens with which the prepared conversations end the assistant's turns.
std::vector<int64_t> end_of_turn_tokens(const std::string& prepared);

/// The topology's data files, as the values of base/value_names.hpp.
class Batches final : public Samples {
 public:
  Batches(const Topology& topology, DataUse use, const ModelSpec& model,
          const std::string& prepared);

  int64_t samples() const override;
  std::string fingerprint() const override;
  int64_t scored_tokens(SampleRange range) const override;
  int64_t sequences(SampleRange range) const override;
  Values microbatch(SampleRange range) const override;

  /// The sequences of the sample at a place, by numbers that no shuffle and no epoch changes.
  std::vector<int64_t> sequences_at(int64_t place) const;
  /// Visits those of a range's samples. `in_any_order`, it visits all once if that is less work.
  void for_each_sequence(SampleRange range, const std::function<void(int64_t number)>& visit,
                         bool in_any_order = false) const;
  void read(int64_t number, data::Sample& sample) const;
  int64_t length(int64_t number) const;
  int64_t scored_tokens_of(int64_t number) const;

  const std::optional<data::DecoderTokens>& decoder() const { return decoder_; }
  /// A line on the records, or nothing if there are only windows of text.
  std::string describe() const;
  const data::RecordCounts& counts() const { return counts_; }

 private:
  bool random() const { return sources_.empty(); }
  std::vector<int64_t> sequences_of(size_t source, int64_t sample) const;
  std::pair<const data::Corpus*, int64_t> locate(int64_t number) const;

  std::vector<data::SampleSource> sources_;
  std::vector<int64_t> first_numbers_;  // by source
  std::vector<double> shares_;          // as `source_at` takes them; none unless sources are mixed
  data::RecordCounts counts_;
  int width_;
  bool shuffle_;
  uint64_t seed_;
  int64_t seq_len_;
  int64_t vocab_size_;
  std::optional<data::DecoderTokens> decoder_;
};

}  // namespace actorpp
