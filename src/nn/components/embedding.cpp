#include <fmt/format.h>

#include <optional>

#include "actorpp/error.hpp"
#include "base/value_names.hpp"
#include "nn/components/norm.hpp"
#include "nn/functions.hpp"
#include "nn/model_layer.hpp"

namespace actorpp::nn {
namespace {

class Embedding final : public ModelLayer {
 public:
  Embedding(const LayerWeights& weights, const EmbeddingSpec& spec)
      : ModelLayer(weights),
        table_(weights.at(spec.module + ".weight")),
        padding_row_(spec.padding_row),
        dropout_(spec.dropout),
        scale_(spec.scale),
        needs_samples_(weights.spec().has_dropout) {
    const auto& shard = weights.parameter(spec.module + ".weight").shard;
    if (shard) vocabulary_ = shard->runs.at(0).front();
    // The tensor workers' results are summed, so only the first adds the positions.
    if (spec.positions && weights.spec().tensor_index == 0) {
      positions_ = weights.at(spec.positions->module + ".weight");
    }
    if (spec.encoder_norm) encoder_norm_.emplace(weights, *spec.encoder_norm);
  }

 private:
  void compute(Pass& pass, Rows rows) const override {
    if (encoder_norm_ && pass.has(hidden)) {
      const Variable encoded = pass.get(hidden, pass.rows(value_names::lengths));
      const Variable memory = dropout(pass, (*encoder_norm_)(pass, encoded), dropout_);
      // The decoder blocks' partial gradients add up locally, so one all-reduce serves them all.
      pass.put(encoder_output, copy_to_tensor_parallel(pass, memory));
    }
    const std::string_view tokens =
        encoder_norm_ ? value_names::decoder_tokens : value_names::tokens;
    Variable x = embed_tokens(pass, pass.integers(tokens));
    x.rows = rows;
    if (positions_.value.defined()) x = add(pass, x, embed_positions(pass, rows));
    if (forces_gradient(pass)) x = require_gradient(pass, x);
    if (vocabulary_) x = reduce_from_tensor_parallel(pass, TensorRows(pass, rows), x);
    pass.put(hidden, dropout(pass, scale(pass, x, scale_), dropout_));

    pass.drop(tokens);
    if (!needs_samples_ && !pass.context().predicts) pass.drop(value_names::samples);
  }

  /// A token in another tensor worker's shard of the vocabulary gives zeros.
  Variable embed_tokens(Pass& pass, std::span<const int64_t> tokens) const {
    if (!vocabulary_) return look_up(pass, table_, tokens, padding_row_);
    const IdsWithin own(tokens, *vocabulary_);
    const auto padding =
        padding_row_ ? std::optional(*padding_row_ - vocabulary_->first) : std::nullopt;
    return place_rows(pass, look_up(pass, table_, own.ids, padding), own.places,
                      std::ssize(tokens));
  }

  Variable embed_positions(Pass& pass, Rows rows) const {
    const int64_t needed = reach_of(rows);
    if (needed > positions_.value.size(0)) {
      throw InputError(
          fmt::format("a sequence of {} tokens is longer than the model's {} positions", needed,
                      positions_.value.size(0)));
    }
    return look_up(pass, positions_, positions_of(rows));
  }

  Weight table_;
  std::optional<Range> vocabulary_;  // the table's rows, if tensor workers split it
  std::optional<int64_t> padding_row_;
  double dropout_;
  double scale_;
  Weight positions_;
  std::optional<Norm> encoder_norm_;
  bool needs_samples_;  // their indices seed the dropout masks
};

}  // namespace

std::unique_ptr<LayerInstance> instantiate(const LayerWeights& weights, const EmbeddingSpec& spec) {
  return std::make_unique<Embedding>(weights, spec);
}

}  // namespace actorpp::nn
