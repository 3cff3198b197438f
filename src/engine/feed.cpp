#include "engine/feed.hpp"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>

#include <algorithm>

#include "base/range.hpp"
#include "base/value_names.hpp"
#include "nn/parallel/context_shards.hpp"
#include "ops/ops.hpp"

namespace actorpp {
namespace {

namespace names = value_names;

at::Tensor integers(const std::vector<int64_t>& values) { return at::tensor(values, at::kLong); }

Values decode_inputs(const ModelSpec& model, const protocol::Decode& decode) {
  Values values;
  const auto add = [&](auto tokens_name, auto lengths_name, const std::vector<int64_t>& tokens) {
    values.set(tokens_name, integers(tokens));
    values.set(lengths_name, integers({std::ssize(tokens)}));
  };
  const bool first = decode.generated == 0;
  if (first || !model.encoder_decoder) add(names::tokens, names::lengths, decode.tokens);
  if (model.encoder_decoder) {
    add(names::decoder_tokens, names::decoder_lengths,
        first ? std::vector{model.decoder_start_token} : decode.tokens);
  }
  values.set(names::samples, integers({0}));
  return values;
}

at::Tensor own_tokens(const Values& microbatch, const Layout& layout, int index) {
  const at::Tensor given = microbatch.at(names::lengths).contiguous();
  const std::span<const int64_t> lengths(given.const_data_ptr<int64_t>(), given.numel());
  const std::vector<int64_t> starts = nn::starts_of(lengths);
  std::vector<nn::Segment> rows =
      nn::context_rows(lengths, layout.sequence_mode, index, layout.context);
  for (nn::Segment& segment : rows) segment.first += starts[segment.sample];
  return microbatch.at(names::tokens).index_select(0, integers(nn::positions_of(rows)));
}

}  // namespace

Feed::Feed(const Assignment& assignment, const Placement& placement, int worker,
           const protocol::Order& order)
    : layout_(&placement.layout()),
      context_index_(layout_->index(worker, Axis::Context)),
      first_part_(int64_t{layout_->index(worker, replica_axes)} * layout_->schedule.chunks),
      parts_(int64_t{layout_->replicas} * layout_->schedule.chunks) {
  const ModelSpec& model = placement.model();
  const auto count_terms = [&] {
    if (assignment.objective->mean == Objective::Mean::OverTokens)
      return data_->scored_tokens(samples_);
    return data_->sequences(samples_) / model.sequences;
  };
  if (const auto* train = std::get_if<protocol::Train>(&order)) {
    data_ = assignment.train_data.get();
    samples_ = {train->first_sample, train->samples};
    // The mean is over the whole step, so gradients need no scaling after the loss.
    // It is counted by microbatch, since a user's source may draw at random for each.
    int64_t terms = terms_ = assignment.objective ? count_terms() : 0;
    for (int64_t part = 0; part < parts_ && !assignment.objective; ++part) {
      const Range range = split_range(samples_.count, part, parts_);
      terms += data_->scored_tokens({samples_.first + range.first, range.count});
    }
    loss_scale_ = at::scalar_tensor(train->loss_scale / std::max(1.0, static_cast<double>(terms)),
                                    at::kDouble);
    if (model.balance == Topology::Moe::Balance::Sample) {
      step_sequences_ = at::scalar_tensor(data_->sequences(samples_), at::kLong);
    }
  } else if (const auto* evaluate = std::get_if<protocol::Evaluate>(&order)) {
    data_ = assignment.eval_data.get();
    samples_ = {evaluate->first_sample, evaluate->samples};
    loss_scale_ = at::scalar_tensor(1.0, at::kDouble);
    if (assignment.objective && !evaluate->of_reference) terms_ = count_terms();
  } else if (layout_->index(worker, expert_data_parallel_axes) == 0) {
    // A whole expert-parallel group decodes the text, so that every expert is at hand.
    prompt_ = decode_inputs(placement.model(), std::get<protocol::Decode>(order));
  }
}

Values Feed::microbatch(int index) const {
  if (data_ == nullptr) return prompt_;
  const Range range = split_range(samples_.count, first_part_ + index, parts_);
  Values values = data_->microbatch({samples_.first + range.first, range.count});
  if (values.empty() && layout_->expert == 1) return values;
  // With no rows of its own, a worker still runs its experts for the others.
  if (values.empty()) {
    for (const auto name : {names::tokens, names::lengths, names::targets, names::samples}) {
      values.set(name, integers({}));
    }
  }
  values.set(names::loss_scale, loss_scale_);
  if (step_sequences_.defined()) values.set(names::step_sequences, step_sequences_);
  if (layout_->context > 1) values.set(names::tokens, own_tokens(values, *layout_, context_index_));
  return values;
}

int64_t choose_token(const at::Tensor& logits, const Sampling& sampling, int64_t generated) {
  if (sampling.temperature == 0) return logits.argmax().item<int64_t>();
  const auto [sorted, tokens] = logits.cpu().to(at::kDouble).sort(/*stable=*/true, 0, true);
  const at::Tensor mass = sorted.sub(sorted[0]).div(sampling.temperature).softmax(0).cumsum(0);
  const auto* begin = mass.const_data_ptr<double>();
  // The nucleus is the fewest likeliest tokens whose mass reaches top_p.
  const double* last = std::lower_bound(begin, begin + mass.numel() - 1, sampling.top_p);
  const uint64_t bits = ops::random_key({sampling.seed, static_cast<uint64_t>(generated)});
  const double draw = static_cast<double>(bits >> 11) * 0x1p-53 * *last;
  return tokens[std::upper_bound(begin, last, draw) - begin].item<int64_t>();
}

}  // namespace actorpp
