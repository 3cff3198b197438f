#pragma once

#include <memory>
#include <vector>

#include "actorpp/topology.hpp"
#include "data/corpus.hpp"
#include "data/samples.hpp"

namespace actorpp::data {

/// The samples that one use has of a corpus: its records or their packs, on that use's side of
/// data.eval_fraction. A record is `width` sequences in a row. Safe to share among threads.
class SampleSource {
 public:
  SampleSource(const PreparedSource& prepared, const Topology::Data& settings, DataUse use,
               int width);

  const Corpus& corpus() const { return corpus_; }
  int64_t records() const { return holds_out_ ? held_out_ : all_records_ - held_out_; }
  int64_t left_for_evaluation() const { return holds_out_ ? 0 : held_out_; }
  int64_t samples() const { return packs_ ? pack_contents_.count : records(); }
  uint64_t fingerprint() const;

  /// Appends the numbers in the corpus of a sample's sequences.
  void add_sequences(int64_t sample, std::vector<int64_t>& numbers) const;

  /// Packs the records into the cache, unless they are there. Throws InputError.
  Part pack(int64_t seq_len) const;

 private:
  int64_t first_sequence(int64_t record) const;

  Corpus corpus_;
  int width_;
  int64_t all_records_;
  int64_t held_out_ = 0;
  bool holds_out_;
  Contents pack_contents_;
  std::shared_ptr<const InputFile> packs_;  // each pack's records, and then where each pack starts
};

}  // namespace actorpp::data
