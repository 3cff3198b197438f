#include <ATen/ops/scalar_tensor.h>

#include <vector>

#include "data/value_names.hpp"
#include "models/functions.hpp"
#include "models/linear.hpp"
#include "models/model_layer.hpp"
#include "models/norm.hpp"

namespace actorpp::models {
namespace {

struct ScoredRows {
  std::vector<int64_t> rows;
  std::vector<int64_t> targets;
  std::vector<int64_t> lengths;  // by sample
};

ScoredRows scored_rows(std::span<const int64_t> targets, std::span<const int64_t> lengths) {
  ScoredRows scored;
  int64_t row = 0;
  for (const int64_t length : lengths) {
    int64_t& count = scored.lengths.emplace_back(0);
    for (const int64_t end = row + length; row < end; ++row) {
      if (targets[row] == value_names::unscored) continue;
      scored.rows.push_back(row);
      scored.targets.push_back(targets[row]);
      ++count;
    }
  }
  return scored;
}

/// The last norm, the logits and the loss. Only rows that count get logits, which for a large
/// vocabulary are most of the work and the memory.
class Head final : public ModelLayer {
 public:
  explicit Head(const LayerWeights& weights)
      : ModelLayer(weights),
        norm_(weights, weights.model().decoder.final_norm),
        linear_(weights, "", weights.model().head_shape()),
        dropout_(weights.model().dropout.final_norm),
        input_scale_(weights.model().head_input_scale) {}

 private:
  void compute(Pass& pass, std::span<const int64_t> lengths) const override {
    const Variable x = pass.get(hidden, lengths);
    pass.drop_all();
    if (pass.mode() != Mode::Decode) return score(pass, x);
    const ScoredRows last{.rows = {x.value.size(0) - 1}, .lengths = {1}};
    pass.put(value_names::logits, {logits_of(pass, x, last).value.flatten()});
  }

  Variable logits_of(Pass& pass, const Variable& x, const ScoredRows& wanted) const {
    const Variable normalized = dropout(pass, norm_(pass, x), dropout_);
    const Variable rows = select_rows(pass, normalized, wanted.rows, wanted.lengths);
    return linear_(pass, scale(pass, rows, input_scale_));
  }

  void score(Pass& pass, const Variable& x) const {
    const bool evaluating = pass.mode() == Mode::Evaluate;
    const ScoredRows scored = scored_rows(pass.integers(value_names::targets), x.lengths);
    const at::Tensor count = at::scalar_tensor(std::ssize(scored.rows), at::kLong);
    pass.put(value_names::scored, {count});
    if (scored.rows.empty()) {
      pass.put(value_names::loss, {at::scalar_tensor(0, at::kDouble)});
      if (evaluating) pass.put(value_names::correct, {count});
      return;
    }

    const Variable logits = logits_of(pass, x, scored);
    const at::Tensor targets = index_tensor(scored.targets, logits.value.device());
    if (evaluating) pass.put(value_names::correct, {logits.value.argmax(1).eq(targets).sum()});
    const double loss_scale = evaluating ? 1 : pass.input(value_names::loss_scale).item<double>();
    pass.put(value_names::loss, {ops::cross_entropy(logits.value, targets, loss_scale)});
    if (logits.flows()) pass.tape().seed(logits.slot, logits.value);
  }

  Norm norm_;
  Linear linear_;
  double dropout_;
  double input_scale_;
};

}  // namespace

std::unique_ptr<LayerInstance> make_head(const LayerWeights& weights) {
  return std::make_unique<Head>(weights);
}

}  // namespace actorpp::models
