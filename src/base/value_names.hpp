#pragma once

#include <cstdint>
#include <string_view>

// The values that a microbatch starts with, and those that the head ends it with. Samples are
// packed end to end, and each sequence of a pack or a pair is a sample here.
// All start on the CPU, and are int64 unless it says otherwise.
namespace actorpp::value_names {

inline constexpr std::string_view tokens = "tokens";    // [tokens]; an encoder's, if there is one
inline constexpr std::string_view lengths = "lengths";  // [samples], each at least 1
inline constexpr std::string_view decoder_tokens = "decoder_tokens";  // only with an encoder
inline constexpr std::string_view decoder_lengths = "decoder_lengths";
inline constexpr std::string_view targets = "targets";  // what each output row should predict
inline constexpr std::string_view samples = "samples";  // [samples]: by `sequence_id`
inline constexpr std::string_view loss_scale =
    "loss_scale";  // float64: fp16's loss scale, or 1, over what the loss is a mean of

// For the balancing loss: how many the step has, over all replicas.
inline constexpr std::string_view step_sequences = "step_sequences";
inline constexpr std::string_view reference = "reference";  // float64, as in Completions

inline constexpr std::string_view loss = "loss";      // float64 sum over scored rows, unscaled
inline constexpr std::string_view scored = "scored";  // how many rows that was
inline constexpr std::string_view balance_loss = "balance_loss";  // float64: its part of the mean
inline constexpr std::string_view metrics = "metrics";            // float64 sums: an Objective's
inline constexpr std::string_view correct = "correct";  // evaluating: rows whose argmax is right
// When predicting, a row for each scored token: its likeliest id and its loss in float64, and on
// the CPU its sample, its place among that sample's scored tokens, and its target.
inline constexpr std::string_view predictions = "predictions";
inline constexpr std::string_view predicted_rows = "predicted_rows";
inline constexpr std::string_view logits = "logits";  // decoding: [vocabulary], the last row's

/// For sequence `index` of the sample at a place of the global order. The first's is the place.
constexpr int64_t sequence_id(int64_t place, int64_t index) { return place + (index << 39); }

inline constexpr int64_t unscored = -100;  // in targets

}  // namespace actorpp::value_names
