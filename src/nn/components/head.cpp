#include <ATen/ops/cat.h>
#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <vector>

#include "base/value_names.hpp"
#include "comm/process_group.hpp"
#include "nn/components/balance_loss.hpp"
#include "nn/components/norm.hpp"
#include "nn/functions.hpp"
#include "nn/model_layer.hpp"
#include "nn/parallel/split_linear.hpp"
#include "objective/objective.hpp"
#include "spec/loss_chunks.hpp"
#include "spec/sharding.hpp"

namespace actorpp::nn {
namespace {

struct ScoredRows {
  std::vector<int64_t> indices;
  std::vector<int64_t> targets;
  std::vector<Segment> rows;  // as if the samples had only their scored positions

  ScoredRows part(Range run) const {
    const auto of = [&](const std::vector<int64_t>& all) {
      return std::vector(all.begin() + run.first, all.begin() + run.first + run.count);
    };
    return {of(indices), of(targets), narrow(rows, run)};
  }
};

/// `targets` and `lengths` are those of the whole samples.
ScoredRows scored_rows(std::span<const int64_t> targets, std::span<const int64_t> lengths,
                       Rows rows) {
  const std::vector<int64_t> starts = starts_of(lengths);
  ScoredRows scored;
  int64_t index = 0;
  for (const Segment& segment : rows) {
    const auto of_sample = targets.subspan(starts[segment.sample]);
    const int64_t skipped =
        std::ranges::count(of_sample.first(segment.first), value_names::unscored);
    scored.rows.push_back({segment.sample, segment.first - skipped});
    for (const int64_t target : of_sample.subspan(segment.first, segment.count)) {
      if (target != value_names::unscored) {
        scored.indices.push_back(index);
        scored.targets.push_back(target);
        ++scored.rows.back().count;
      }
      ++index;
    }
  }
  return scored;
}

/// value_names::predicted_rows. `samples` are their places in the data.
at::Tensor describe_rows(const ScoredRows& scored, std::span<const int64_t> samples) {
  std::vector<int64_t> rows;
  for (auto target = scored.targets.begin(); const Segment& segment : scored.rows) {
    for (int64_t place = segment.first; place < segment.first + segment.count; ++place) {
      rows.insert(rows.end(), {samples[segment.sample], place, *target++});
    }
  }
  return index_tensor(rows, at::kCPU).view({-1, 3});
}

/// Only scored rows get logits, which for a large vocabulary are most of the work and the memory.
class Head final : public ModelLayer {
 public:
  Head(const LayerWeights& weights, const HeadSpec& spec)
      : ModelLayer(weights),
        norm_(weights, spec.norm),
        linear_(weights, spec.logits),
        dropout_(spec.dropout),
        input_scale_(spec.input_scale),
        soft_cap_(spec.soft_cap),
        balance_(weights.spec()),
        vocabulary_size_(spec.logits.outputs()),
        resident_(weights.are_resident()) {}

 private:
  void compute(Pass& pass, Rows rows) const override {
    const TensorRows tensor_rows(pass, rows);
    const Variable x = pass.get(hidden, tensor_rows.own_rows(pass));
    const at::Tensor balance = balance_(pass, lengths(pass));
    pass.drop_all();
    if (balance.defined()) pass.put(value_names::balance_loss, {balance});
    if (pass.mode() != Mode::Decode) return score(pass, tensor_rows, x);
    const ScoredRows last{.indices = {x.value.size(0) - 1}, .rows = {{.count = 1}}};
    const at::Tensor own = logits_of(pass, tensor_rows, normalize(pass, x), last).value.flatten();
    ProcessGroup* group = tensor_rows.group;
    if (group == nullptr) return pass.put(value_names::logits, {own});
    std::vector<Range> shards(group->size());
    for (int rank = 0; Range& shard : shards) {
      shard = shard_columns(vocabulary_size_, rank++, group->size()).runs.front();
    }
    pass.put(value_names::logits, {group->all_gather(own, shards).wait()});
  }

  Variable normalize(Pass& pass, const Variable& x) const {
    return dropout(pass, norm_(pass, x), dropout_);
  }

  Variable logits_of(Pass& pass, const TensorRows& tensor_rows, const Variable& normalized,
                     const ScoredRows& wanted) const {
    TensorRows chosen = tensor_rows.selection(wanted.indices, wanted.rows);
    // Joining a ring's results would hold the logits twice, to hide a far smaller transfer.
    chosen.ring = false;
    const IdsWithin own(wanted.indices, tensor_rows.own_shard());
    const Variable rows = select_rows(pass, normalized, own.ids, chosen.own_rows(pass));
    return soft_cap(pass, column_parallel(pass, chosen, linear_, scale(pass, rows, input_scale_)),
                    soft_cap_);
  }

  void score(Pass& pass, const TensorRows& tensor_rows, const Variable& x) const {
    const bool evaluating = pass.mode() == Mode::Evaluate;
    const ScoredRows scored =
        scored_rows(pass.integers(value_names::targets), lengths(pass), tensor_rows.rows);
    const at::Tensor count = at::scalar_tensor(std::ssize(scored.indices), at::kLong);
    pass.put(value_names::scored, {count});
    if (scored.indices.empty()) {
      pass.put(value_names::loss, {at::scalar_tensor(0, at::kDouble)});
      if (evaluating) pass.put(value_names::correct, {count});
      // The backward still runs for other workers' scored rows, and for the balancing loss.
      const bool needed = pass.context_group() != nullptr ||
                          pass.context().expert_group != nullptr ||
                          pass.has(value_names::balance_loss);
      if (x.requires_grad() && needed) {
        pass.tape().seed(x.slot, x.value.new_zeros(x.value.sizes()));
      }
      return;
    }

    if (pass.context().predicts) {
      pass.put(value_names::predicted_rows,
               {describe_rows(scored, pass.integers(value_names::samples))});
    }
    const Variable normalized = normalize(pass, x);
    if (resident_ && pass.context().chunk_logits > 0)
      return score_in_chunks(pass, tensor_rows, normalized, scored);
    add_scores(pass, tensor_rows, normalized, scored);
  }

  /// Each chunk's backward runs before the next chunk's logits are computed.
  void score_in_chunks(Pass& pass, const TensorRows& tensor_rows, const Variable& normalized,
                       const ScoredRows& scored) const {
    const int workers = tensor_rows.group != nullptr ? tensor_rows.group->size() : 1;
    const int64_t tokens = std::ssize(scored.indices);
    const int64_t rows =
        loss_chunk_rows(tokens, vocabulary_size_ / workers, pass.context().chunk_logits);
    const uint64_t site = pass.dropout_site();
    for (int64_t first = 0; first < tokens; first += rows) {
      pass.rewind_dropout(site);
      const ScoredRows chunk = scored.part({first, std::min(rows, tokens - first)});
      pass.forward_and_backward(
          normalized, [&](const Variable& input) { add_scores(pass, tensor_rows, input, chunk); });
    }
  }

  void add_scores(Pass& pass, const TensorRows& tensor_rows, const Variable& normalized,
                  const ScoredRows& scored) const {
    const Variable logits = logits_of(pass, tensor_rows, normalized, scored);
    const ScoredLogits given{logits.value,
                             scored.targets,
                             {logits.first_column, logits.value.size(1)},
                             tensor_rows.group};
    if (pass.context().predicts) {
      constexpr std::string_view name = value_names::predictions;
      const at::Tensor more = objective_->predict(given);
      pass.put(name, {pass.has(name) ? at::cat({pass.get(name).value, more}) : more});
    }
    const Values results =
        pass.mode() == Mode::Evaluate
            ? objective_->evaluate(given)
            : objective_->train(given, pass.input(value_names::loss_scale).item<double>());
    for (const auto& [name, sum, carries_gradient] : results) {
      pass.put(name, {pass.has(name) ? pass.get(name).value.add(sum) : sum});
    }
    if (logits.requires_grad()) pass.tape().seed(logits.slot, logits.value);
  }

  Norm norm_;
  Linear linear_;
  double dropout_;
  double input_scale_;
  double soft_cap_;
  BalanceLoss balance_;
  int64_t vocabulary_size_;
  bool resident_;
  std::unique_ptr<Objective> objective_ = make_cross_entropy();
};

}  // namespace

std::unique_ptr<LayerInstance> instantiate(const LayerWeights& weights, const HeadSpec& spec) {
  return std::make_unique<Head>(weights, spec);
}

}  // namespace actorpp::nn
