#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace actorpp::data {

/// What a token file holds. A stream is bare tokens, which are cut into windows. Records are each
/// sample's int32 tokens and then its labels, followed at `index_offset` by one IndexEntry each,
/// and by a summary in JSON.
struct Contents {
  int64_t count = 0;         // tokens of a stream, or records
  int64_t token_bytes = 4;   // 1, 2, 4 or 8
  int64_t index_offset = 0;  // 0 in a stream
  uint64_t hash = 0;         // of the tokens and labels
  int64_t truncated = 0;     // records that were longer than seq_len
  int64_t left_out = 0;      // records of no tokens at all
  int64_t unscored = 0;      // records with nothing to score

  bool is_stream() const { return index_offset == 0; }
};

struct IndexEntry {
  int64_t offset = 0;
  int64_t tokens = 0;
  int64_t labels = 0;
  int64_t scored = 0;
};

/// One data file, ready to train on: the file itself, or its conversion in the cache.
struct Part {
  std::filesystem::path file;
  int64_t file_bytes = 0;
  bool cached = false;
  Contents contents;
  std::vector<int64_t> end_of_turn_tokens;  // that end the assistant's turns in its conversations
};

/// Labels are as in transformers: beside a decoder's tokens and not shifted, or an
/// encoder-decoder's target.
struct Sample {
  std::vector<int32_t> tokens;
  std::vector<int32_t> labels;
};

template <class Plain>
std::string_view bytes_of(const Plain* first, size_t count = 1) {
  return {reinterpret_cast<const char*>(first), count * sizeof(Plain)};
}

/// What the user is told of a use's files of records. A preference pair counts once.
struct RecordCounts {
  int64_t records = 0;
  int64_t cut = 0;
  int64_t dropped = 0;
  int64_t unscored = 0;
};

/// Parts that are one sequence of samples.
struct PreparedSource {
  std::vector<Part> parts;
  double weight = 0;
  Part packs;  // with data.pack, for training
};

/// What `prepare_data` hands to the other ranks.
struct Prepared {
  std::vector<PreparedSource> sources;  // one, unless they are mixed by weight; none if random
  RecordCounts counts;
};

std::string to_text(const Prepared& prepared);
Prepared prepared_from_text(const std::string& text);

std::string to_text(const Part& part);
Part part_from_text(const std::string& text);

}  // namespace actorpp::data
