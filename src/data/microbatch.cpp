#include "data/microbatch.hpp"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <vector>

#include "base/value_names.hpp"

namespace actorpp::data {

std::optional<DecoderTokens> decoder_tokens_of(const ModelSpec& model) {
  if (!model.encoder_decoder) return std::nullopt;
  return DecoderTokens{model.decoder_start_token, model.decoder_pad_token};
}

Values pack_samples(SampleRange range, const std::optional<DecoderTokens>& decoder,
                    const std::function<void(int64_t place, std::vector<Sample>&)>& read) {
  Values values;
  if (range.count == 0) return values;
  std::vector<int64_t> ids;

  std::vector<int64_t> tokens;
  std::vector<int64_t> lengths;
  std::vector<int64_t> targets;
  std::vector<int64_t> decoder_tokens;
  std::vector<int64_t> decoder_lengths;
  const auto append = [&](const Sample& sample) {
    const std::vector<int32_t>& labels = sample.labels;
    tokens.insert(tokens.end(), sample.tokens.begin(), sample.tokens.end());
    lengths.push_back(std::ssize(sample.tokens));
    if (decoder) {
      targets.insert(targets.end(), labels.begin(), labels.end());
      decoder_tokens.push_back(decoder->start);
      decoder_tokens.insert(decoder_tokens.end(), labels.begin(), labels.end() - 1);
      decoder_lengths.push_back(std::ssize(labels));
    } else {
      targets.insert(targets.end(), labels.begin() + 1, labels.end());
      targets.push_back(value_names::unscored);
    }
  };
  std::vector<Sample> sequences;
  for (int64_t place = range.first; place < range.first + range.count; ++place) {
    read(place, sequences);
    for (int64_t index = 0; index < std::ssize(sequences); ++index) {
      append(sequences[index]);
      ids.push_back(value_names::sequence_id(place, index));
    }
  }

  values.set(value_names::tokens, at::tensor(tokens, at::kLong));
  values.set(value_names::lengths, at::tensor(lengths, at::kLong));
  if (decoder) {
    std::ranges::replace(decoder_tokens, value_names::unscored, decoder->pad);
    values.set(value_names::decoder_tokens, at::tensor(decoder_tokens, at::kLong));
    values.set(value_names::decoder_lengths, at::tensor(decoder_lengths, at::kLong));
  }
  values.set(value_names::targets, at::tensor(targets, at::kLong));
  values.set(value_names::samples, at::tensor(ids, at::kLong));
  return values;
}

}  // namespace actorpp::data
