#include <ATen/ops/cat.h>
#include <ATen/ops/scalar_tensor.h>

#include <ATen/ops/stack.h>
#include <algorithm>
#include <vector>

#include "base/value_names.hpp"
#include "comm/process_group.hpp"
#include "nn/components/balance_loss.hpp"
#include "nn/components/norm.hpp"
#include "nn/components/scored_rows.hpp"
#include "nn/components/sequence_loss.hpp"
#include "nn/functions.hpp"
#include "nn/model_layer.hpp"
#include "nn/parallel/split_linear.hpp"
#include "objective/cross_entropy.hpp"
#include "spec/loss_chunks.hpp"
#include "spec/sharding.hpp"

namespace actorpp::nn {
namespace {

/// Only scored rows get logits, which for a large vocabulary are most of the work and the memory.
class Head final : public ModelLayer {
 public:
  Head(const LayerWeights& weights, const HeadSpec& spec)
      : ModelLayer(weights),
        norm_(weights, spec.norm),
        linear_(weights, spec.logits),
        matrix_blocks_(
            weights.joined(std::vector{spec.logits.parts.front().module + ".weight"}).value_blocks),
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
      if (pass.context().objective != nullptr && !lengths(pass).empty()) {
        // The context group's other workers come to the loss only after ZeRO 3's gathers.
        if (matrix_blocks_) matrix_blocks_([](int64_t, const at::Tensor&) {});
        sequence_loss(pass, lengths(pass), scored, x.value.new_empty({0}, at::kDouble));
      }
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
    if (pass.context().objective != nullptr)
      return score_sequences(pass, tensor_rows, normalized, scored);
    for_each_chunk(pass, tensor_rows, normalized, scored,
                   [&](const Variable& logits, const ScoredLogits& given, Range) {
                     if (evaluating) add_predictions(pass, given);
                     add_to(pass, value_names::loss, cross_entropy(given, loss_scale(pass)));
                     if (logits.requires_grad()) pass.tape().seed(logits.slot, logits.value);
                   });
  }

  /// An Objective needs all log-probabilities before any gradient, so several chunks take two
  /// rounds.
  void score_sequences(Pass& pass, const TensorRows& tensor_rows, const Variable& normalized,
                       const ScoredRows& scored) const {
    std::vector<at::Tensor> losses;
    at::Tensor factors;
    const auto seed = [&](const Variable& logits, const ScoredLogits& given, Range run) {
      if (!logits.requires_grad()) return;
      cross_entropy(given, loss_scale(pass));
      pass.tape().seed(logits.slot,
                       logits.value.mul_(rows_of(factors, run).to(at::kFloat).unsqueeze(1)));
    };
    const uint64_t site = pass.dropout_site();
    for_each_chunk(pass, tensor_rows, normalized, scored,
                   [&](const Variable& logits, const ScoredLogits& given, Range run) {
                     if (pass.mode() == Mode::Evaluate) add_predictions(pass, given);
                     losses.push_back(token_losses(given));
                     if (run.first + run.count < std::ssize(scored.indices)) return;
                     factors = sequence_loss(pass, lengths(pass), scored, at::cat(losses));
                     if (run.first == 0) seed(logits, given, run);
                   });
    if (losses.size() == 1 || pass.mode() != Mode::Train) return;
    pass.rewind_dropout(site);
    for_each_chunk(pass, tensor_rows, normalized, scored, seed);
  }

  /// Shows `visit` the logits of runs of the scored rows. Where they are chunked, each chunk's
  /// backward runs before the next chunk's logits are computed.
  template <class Visit>
  void for_each_chunk(Pass& pass, const TensorRows& tensor_rows, const Variable& normalized,
                      const ScoredRows& scored, const Visit& visit) const {
    const auto show = [&](const Variable& input, const ScoredRows& chunk, Range run) {
      const Variable logits = logits_of(pass, tensor_rows, input, chunk);
      visit(logits,
            ScoredLogits{logits.value,
                         chunk.targets,
                         {logits.first_column, logits.value.size(1)},
                         tensor_rows.group},
            run);
    };
    const int64_t tokens = std::ssize(scored.indices);
    if (!resident_ || pass.context().chunk_logits == 0)
      return show(normalized, scored, {0, tokens});
    const int workers = tensor_rows.group != nullptr ? tensor_rows.group->size() : 1;
    const int64_t rows =
        loss_chunk_rows(tokens, vocabulary_size_ / workers, pass.context().chunk_logits);
    const uint64_t site = pass.dropout_site();
    for (int64_t first = 0; first < tokens; first += rows) {
      pass.rewind_dropout(site);
      const Range run{first, std::min(rows, tokens - first)};
      pass.forward_and_backward(normalized,
                                [&](const Variable& input) { show(input, scored.part(run), run); });
    }
  }

  static std::optional<double> loss_scale(const Pass& pass) {
    if (pass.mode() != Mode::Train) return {};
    return pass.input(value_names::loss_scale).item<double>();
  }

  static void add_to(Pass& pass, std::string_view name, const at::Tensor& more) {
    pass.put(name, {pass.has(name) ? pass.get(name).value.add(more) : more});
  }

  static void add_predictions(Pass& pass, const ScoredLogits& given) {
    const at::Tensor ids = likeliest_ids(given);
    add_to(pass, value_names::correct, ids.eq(index_tensor(given.targets, ids.device())).sum());
    if (!pass.context().predicts) return;
    constexpr std::string_view name = value_names::predictions;
    const at::Tensor more = at::stack({ids.to(at::kDouble), token_losses(given)}, 1);
    pass.put(name, {pass.has(name) ? at::cat({pass.get(name).value, more}) : more});
  }

  Norm norm_;
  Linear linear_;
  RowBlocks matrix_blocks_;
  double dropout_;
  double input_scale_;
  double soft_cap_;
  BalanceLoss balance_;
  int64_t vocabulary_size_;
  bool resident_;
};

}  // namespace

std::unique_ptr<LayerInstance> instantiate(const LayerWeights& weights, const HeadSpec& spec) {
  return std::make_unique<Head>(weights, spec);
}

}  // namespace actorpp::nn
