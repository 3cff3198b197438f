#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "data/part.hpp"
#include "store/files.hpp"

namespace actorpp::data {

/// One file of records, or neighbouring streams, which are read as if they were one file.
struct Section {
  size_t first_part = 0;
  size_t end_part = 0;
  int64_t first_sample = 0;
  int64_t samples = 0;
  int64_t tokens = 0;  // of streams only
};

/// Throws InputError if this process cannot see the part as it was prepared.
void check_visible(const Part& part);

std::vector<Section> sections_of(const std::vector<Part>& parts, int64_t seq_len);

/// The samples of a list of parts, by their place in file order. The files are never mapped, so
/// they do not pile up in the process's memory. Safe to share among threads.
class Corpus {
 public:
  /// Throws InputError if this process cannot see a part as it was prepared.
  Corpus(std::vector<Part> parts, int64_t seq_len);

  int64_t samples() const;
  uint64_t fingerprint() const;
  int64_t scored_tokens(int64_t index) const;
  /// Of its longer side.
  int64_t length(int64_t index) const;
  void read(int64_t index, Sample& sample) const;

 private:
  const Section& section_of(int64_t index) const;
  std::shared_ptr<const InputFile> file(size_t part) const;
  IndexEntry entry(const Section& section, int64_t index) const;
  void read_window(const Section& section, int64_t index, std::vector<int32_t>& tokens) const;

  std::vector<Part> parts_;
  int64_t seq_len_;
  std::vector<Section> sections_;
  std::vector<int64_t> starts_;  // of each part, in the counts of all parts before it
  std::vector<std::shared_ptr<const InputFile>> open_files_;
};

}  // namespace actorpp::data
