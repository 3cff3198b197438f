#include "data/batches.hpp"

#include <fmt/format.h>

#include "data/corpus.hpp"
#include "data/microbatch.hpp"
#include "data/order.hpp"

namespace actorpp {

struct Batches::State {
  data::Corpus corpus;
  bool shuffle;
  uint64_t seed;
  int64_t seq_len;
  int64_t vocab_size;
  std::optional<data::DecoderTokens> decoder;

  bool random() const { return corpus.samples() == 0; }

  int64_t index_at(int64_t place) const {
    return data::sample_at(place, corpus.samples(), shuffle, seed);
  }

  void draw(uint64_t place, uint64_t side, std::vector<int32_t>& tokens) const {
    tokens.resize(seq_len);
    for (uint64_t position = 0; position < tokens.size(); ++position) {
      tokens[position] = data::keyed_bits(seed, {place, side, position}) % vocab_size;
    }
  }

  void read(int64_t place, data::Sample& sample) const {
    if (!random()) return corpus.read(index_at(place), sample);
    draw(place, 0, sample.tokens);
    if (decoder) return draw(place, 1, sample.labels);
    sample.labels = sample.tokens;
  }
};

Batches::Batches(const Topology& topology, DataUse use, const ModelSpec& model,
                 const std::string& prepared)
    : state_(std::make_unique<const State>(
          State{.corpus = {data::parts_from_text(prepared), topology.data.seq_len},
                .shuffle = topology.data.shuffle && use == DataUse::Train,
                .seed = topology.train.seed,
                .seq_len = topology.data.seq_len,
                .vocab_size = model.vocab_size,
                .decoder = data::decoder_tokens_of(model)})) {}

Batches::~Batches() = default;

int64_t Batches::samples() const { return state_->corpus.samples(); }

std::string Batches::fingerprint() const {
  if (state_->random()) return fmt::format("random-{}", state_->seq_len);
  return fmt::format("{:016x}", state_->corpus.fingerprint());
}

int64_t Batches::scored_tokens(SampleRange range) const {
  if (state_->random()) return range.count * (state_->seq_len - (state_->decoder ? 0 : 1));
  int64_t scored = 0;
  for (int64_t place = range.first; place < range.first + range.count; ++place) {
    scored += state_->corpus.scored_tokens(state_->index_at(place));
  }
  return scored;
}

Values Batches::microbatch(SampleRange range) const {
  return data::pack_samples(range, state_->decoder, [&](int64_t place, data::Sample& sample) {
    state_->read(place, sample);
  });
}

}  // namespace actorpp
