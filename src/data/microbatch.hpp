#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "data/part.hpp"
#include "data/samples.hpp"
#include "spec/model_spec.hpp"

namespace actorpp::data {

/// A decoder's first input token, and its input after an unscored label.
struct DecoderTokens {
  int64_t start = 0;
  int64_t pad = 0;
};
/// Empty for a model without an encoder.
std::optional<DecoderTokens> decoder_tokens_of(const ModelSpec& model);

/// The sequences that `read` gives for these places, end to end, as base/value_names.hpp has them.
Values pack_samples(SampleRange range, const std::optional<DecoderTokens>& decoder,
                    const std::function<void(int64_t place, std::vector<Sample>&)>& read);

}  // namespace actorpp::data
