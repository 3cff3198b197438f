#include "data/batches.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>

#include "base/text.hpp"
#include "data/order.hpp"

namespace actorpp {

Batches::Batches(const Topology& topology, DataUse use, const ModelSpec& model,
                 const std::string& prepared)
    : width_(model.sequences),
      shuffle_(topology.data.shuffle && use == DataUse::Train),
      seed_(topology.train.seed),
      seq_len_(topology.data.seq_len),
      vocab_size_(model.vocab_size),
      decoder_(data::decoder_tokens_of(model)) {
  const data::Prepared all = data::prepared_from_text(prepared);
  counts_ = all.counts;
  for (int64_t number = 0; const data::PreparedSource& source : all.sources) {
    first_numbers_.push_back(number);
    number += sources_.emplace_back(source, topology.data, use, width_).corpus().samples();
  }
  if (use == DataUse::Eval || sources_.size() < 2) return;
  shares_.resize(sources_.size());
  double later = 0;
  for (size_t source = sources_.size(); source-- > 0;) {
    later += all.sources[source].weight;
    shares_[source] = all.sources[source].weight / later;
  }
}

int64_t Batches::samples() const {
  int64_t count = 0;
  for (const data::SampleSource& source : sources_) count += source.samples();
  return count;
}

std::string Batches::fingerprint() const {
  if (random()) return fmt::format("random-{}", seq_len_);
  if (sources_.size() == 1) return fmt::format("{:016x}", sources_.front().fingerprint());
  RunningDigest hash;
  for (const data::SampleSource& source : sources_)
    hash.add(fmt::format("{} ", source.fingerprint()));
  hash.add(fmt::format("{}", shares_));
  return hash.result().xxh3;
}

std::string Batches::describe() const {
  if (counts_.records == 0) return "";
  int64_t held_out = 0;
  for (const data::SampleSource& source : sources_) held_out += source.left_for_evaluation();
  return fmt::format("{}, {} cut at {} tokens{}, {} with nothing to score; {}{}",
                     counted(counts_.records, "record"), counts_.cut, seq_len_,
                     counts_.dropped > 0 ? fmt::format(" ({} more dropped)", counts_.dropped) : "",
                     counts_.unscored, held_out > 0 ? fmt::format("{} held out, ", held_out) : "",
                     counted(samples(), "sample"));
}

std::vector<int64_t> Batches::sequences_of(size_t source, int64_t sample) const {
  std::vector<int64_t> numbers;
  sources_[source].add_sequences(sample, numbers);
  for (int64_t& number : numbers) number += first_numbers_[source];
  return numbers;
}

std::vector<int64_t> Batches::sequences_at(int64_t place) const {
  if (random()) return width_ == 1 ? std::vector{place} : std::vector{2 * place, 2 * place + 1};
  size_t source = 0;
  if (!shares_.empty()) {
    std::tie(source, place) = data::source_at(place, shares_);
  } else {
    for (; source + 1 < sources_.size() && place >= sources_[source].samples(); ++source) {
      place -= sources_[source].samples();
    }
  }
  return sequences_of(source,
                      data::sample_at(place, sources_[source].samples(), shuffle_, seed_ + source));
}

void Batches::for_each_sequence(SampleRange range, const std::function<void(int64_t)>& visit,
                                bool in_any_order) const {
  if (!in_any_order || random() || range.count <= samples()) {
    for (int64_t place = range.first; place < range.first + range.count; ++place) {
      std::ranges::for_each(sequences_at(place), std::ref(visit));
    }
    return;
  }
  for (size_t source = 0; source < sources_.size(); ++source) {
    for (int64_t sample = 0; sample < sources_[source].samples(); ++sample) {
      std::ranges::for_each(sequences_of(source, sample), std::ref(visit));
    }
  }
}

std::pair<const data::Corpus*, int64_t> Batches::locate(int64_t number) const {
  const auto source = std::ranges::upper_bound(first_numbers_, number) - first_numbers_.begin() - 1;
  return {&sources_[source].corpus(), number - first_numbers_[source]};
}

int64_t Batches::length(int64_t number) const {
  if (random()) return seq_len_;
  const auto [corpus, index] = locate(number);
  return corpus->length(index);
}

int64_t Batches::scored_tokens_of(int64_t number) const {
  if (random()) return seq_len_ - (decoder_ ? 0 : 1);
  const auto [corpus, index] = locate(number);
  return corpus->scored_tokens(index);
}

int64_t Batches::scored_tokens(SampleRange range) const {
  int64_t scored = 0;
  for_each_sequence(range, [&](int64_t number) { scored += scored_tokens_of(number); });
  return scored;
}

int64_t Batches::sequences(SampleRange range) const {
  int64_t count = 0;
  for_each_sequence(range, [&](int64_t) { ++count; });
  return count;
}

Values Batches::microbatch(SampleRange range) const {
  return data::pack_samples(range, decoder_,
                            [&](int64_t place, std::vector<data::Sample>& sequences) {
                              const std::vector<int64_t> numbers = sequences_at(place);
                              sequences.resize(numbers.size());
                              for (size_t index = 0; index < numbers.size(); ++index)
                                read(numbers[index], sequences[index]);
                            });
}

void Batches::read(int64_t number, data::Sample& sample) const {
  if (!random()) {
    const auto [corpus, index] = locate(number);
    return corpus->read(index, sample);
  }
  const auto draw = [&](uint64_t side, std::vector<int32_t>& tokens) {
    tokens.resize(seq_len_);
    for (uint64_t at = 0; at < tokens.size(); ++at) {
      tokens[at] = data::keyed_bits(seed_, {static_cast<uint64_t>(number), side, at}) % vocab_size_;
    }
  };
  draw(0, sample.tokens);
  if (decoder_) return draw(1, sample.labels);
  sample.labels = sample.tokens;
}

}  // namespace actorpp
