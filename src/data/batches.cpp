#include "data/batches.hpp"

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "data/corpus.hpp"
#include "data/order.hpp"
#include "data/value_names.hpp"

namespace actorpp {
namespace {

int64_t pad_token(const ModelSpec& model) {
  const auto config = nlohmann::json::parse(model.config_json, nullptr, false);
  const auto found = config.find("pad_token_id");
  return found != config.end() && found->is_number_integer() ? found->get<int64_t>() : 0;
}

at::Tensor to_tensor(const std::vector<int64_t>& values) {
  at::Tensor tensor = at::empty({std::ssize(values)}, at::kLong);
  std::ranges::copy(values, tensor.mutable_data_ptr<int64_t>());
  return tensor;
}

}  // namespace

struct Batches::State {
  data::Corpus corpus;
  bool shuffle;
  uint64_t seed;
  int64_t seq_len;
  int64_t vocab_size;
  bool encoder_decoder;
  int64_t decoder_start_token;
  int64_t pad_token;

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
    if (encoder_decoder) return draw(place, 1, sample.labels);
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
                .encoder_decoder = model.encoder_decoder,
                .decoder_start_token = model.decoder_start_token,
                .pad_token = pad_token(model)})) {}

Batches::~Batches() = default;

int64_t Batches::samples() const { return state_->corpus.samples(); }

std::string Batches::fingerprint() const {
  if (state_->random()) return fmt::format("random-{}", state_->seq_len);
  return fmt::format("{:016x}", state_->corpus.fingerprint());
}

int64_t Batches::scored_tokens(SampleRange range) const {
  if (state_->random()) return range.count * (state_->seq_len - (state_->encoder_decoder ? 0 : 1));
  int64_t scored = 0;
  for (int64_t place = range.first; place < range.first + range.count; ++place) {
    scored += state_->corpus.scored_tokens(state_->index_at(place));
  }
  return scored;
}

Values Batches::microbatch(SampleRange range) const {
  Values values;
  if (range.count == 0) return values;
  std::vector<int64_t> places(range.count);
  std::iota(places.begin(), places.end(), range.first);

  std::vector<int64_t> tokens;
  std::vector<int64_t> lengths;
  std::vector<int64_t> targets;
  std::vector<int64_t> decoder_tokens;
  std::vector<int64_t> decoder_lengths;
  data::Sample sample;
  for (const int64_t place : places) {
    state_->read(place, sample);
    const std::vector<int32_t>& labels = sample.labels;
    tokens.insert(tokens.end(), sample.tokens.begin(), sample.tokens.end());
    lengths.push_back(std::ssize(sample.tokens));
    if (state_->encoder_decoder) {
      targets.insert(targets.end(), labels.begin(), labels.end());
      decoder_tokens.push_back(state_->decoder_start_token);
      decoder_tokens.insert(decoder_tokens.end(), labels.begin(), labels.end() - 1);
      decoder_lengths.push_back(std::ssize(labels));
    } else {
      targets.insert(targets.end(), labels.begin() + 1, labels.end());
      targets.push_back(value_names::unscored);
    }
  }

  values.set(value_names::tokens, to_tensor(tokens));
  values.set(value_names::lengths, to_tensor(lengths));
  if (state_->encoder_decoder) {
    std::ranges::replace(decoder_tokens, value_names::unscored, state_->pad_token);
    values.set(value_names::decoder_tokens, to_tensor(decoder_tokens));
    values.set(value_names::decoder_lengths, to_tensor(decoder_lengths));
  }
  values.set(value_names::targets, to_tensor(targets));
  values.set(value_names::samples, to_tensor(places));
  return values;
}

}  // namespace actorpp
