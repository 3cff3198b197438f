#include "data/corpus.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace actorpp::data {
namespace {

/// Later parts are opened for each read, so that any list stays within the limit on open files.
constexpr size_t max_open_files = 128;

template <class Token>
void read_tokens(const InputFile& file, int64_t first, int64_t count, std::vector<int32_t>& out) {
  std::vector<Token> stored(count);
  file.read(first * sizeof(Token), stored.data(), count * sizeof(Token));
  out.insert(out.end(), stored.begin(), stored.end());
}

}  // namespace

void check_visible(const Part& part) {
  std::error_code error;
  if (std::cmp_equal(std::filesystem::file_size(part.file, error), part.file_bytes)) return;
  refuse_path(part.file,
              "this rank does not see the file that was prepared ({}); {} must be on a shared file "
              "system{}",
              error ? error.message() : "its size differs", part.cached ? "the cache" : "the data",
              part.cached ? ", so set ACTORPP_CACHE to one" : "");
}

std::vector<Section> sections_of(const std::vector<Part>& parts, int64_t seq_len) {
  std::vector<Section> sections;
  int64_t samples = 0;
  for (size_t next = 0; next < parts.size();) {
    Section section{.first_part = next, .first_sample = samples};
    for (; next < parts.size() && parts[next].contents.is_stream(); ++next) {
      section.tokens += parts[next].contents.count;
    }
    section.samples =
        next > section.first_part ? section.tokens / seq_len : parts[next++].contents.count;
    section.end_part = next;
    samples += section.samples;
    sections.push_back(section);
  }
  return sections;
}

Corpus::Corpus(std::vector<Part> parts, int64_t seq_len)
    : parts_(std::move(parts)), seq_len_(seq_len), sections_(sections_of(parts_, seq_len)) {
  starts_.push_back(0);
  for (const Part& part : parts_) {
    check_visible(part);
    starts_.push_back(starts_.back() + part.contents.count);
    if (open_files_.size() < max_open_files) {
      open_files_.push_back(std::make_shared<const InputFile>(part.file));
    }
  }
}

int64_t Corpus::samples() const {
  return sections_.empty() ? 0 : sections_.back().first_sample + sections_.back().samples;
}

uint64_t Corpus::fingerprint() const {
  RunningDigest hash;
  for (const Part& part : parts_) {
    hash.add(bytes_of(&part.contents.hash));
    if (part.contents.is_stream()) hash.add(fmt::format("{} {}", part.contents.count, seq_len_));
  }
  return hash.value();
}

const Section& Corpus::section_of(int64_t index) const {
  return *(std::ranges::upper_bound(sections_, index, {}, &Section::first_sample) - 1);
}

std::shared_ptr<const InputFile> Corpus::file(size_t part) const {
  if (part < open_files_.size()) return open_files_[part];
  return std::make_shared<const InputFile>(parts_[part].file);
}

IndexEntry Corpus::entry(const Section& section, int64_t index) const {
  const int64_t first_entry = parts_[section.first_part].contents.index_offset;
  return file(section.first_part)
      ->read<IndexEntry>(first_entry + (index - section.first_sample) * sizeof(IndexEntry));
}

int64_t Corpus::scored_tokens(int64_t index) const {
  const Section& section = section_of(index);
  if (parts_[section.first_part].contents.is_stream()) return seq_len_ - 1;
  return entry(section, index).scored;
}

int64_t Corpus::length(int64_t index) const {
  const Section& section = section_of(index);
  if (parts_[section.first_part].contents.is_stream()) return seq_len_;
  const IndexEntry place = entry(section, index);
  return std::max(place.tokens, place.labels);
}

void Corpus::read_window(const Section& section, int64_t index,
                         std::vector<int32_t>& tokens) const {
  int64_t position = starts_[section.first_part] + (index - section.first_sample) * seq_len_;
  const int64_t end = position + seq_len_;
  tokens.clear();
  while (position < end) {
    const size_t part = std::ranges::upper_bound(starts_, position) - starts_.begin() - 1;
    const int64_t count = std::min(end, starts_[part + 1]) - position;
    // No token is negative, so a signed type reads the same as its unsigned twin.
    const int64_t width = parts_[part].contents.token_bytes;
    const auto read = width == 1   ? read_tokens<uint8_t>
                      : width == 2 ? read_tokens<uint16_t>
                      : width == 4 ? read_tokens<uint32_t>
                                   : read_tokens<uint64_t>;
    read(*file(part), position - starts_[part], count, tokens);
    position += count;
  }
}

void Corpus::read(int64_t index, Sample& sample) const {
  const Section& section = section_of(index);
  if (parts_[section.first_part].contents.is_stream()) {
    read_window(section, index, sample.tokens);
    sample.labels = sample.tokens;
    return;
  }
  const IndexEntry place = entry(section, index);
  sample.tokens.resize(place.tokens + place.labels);
  file(section.first_part)
      ->read(place.offset, sample.tokens.data(), sample.tokens.size() * sizeof(int32_t));
  sample.labels.assign(sample.tokens.begin() + place.tokens, sample.tokens.end());
  sample.tokens.resize(place.tokens);
}

}  // namespace actorpp::data
