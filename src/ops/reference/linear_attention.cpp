#include <ATen/ops/arange.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/delta_chunk.hpp"
#include "ops/indices.hpp"
#include "ops/reference/reference.hpp"

namespace actorpp::ops::reference {
namespace {

/// Packed sequences as a batch [sequences, length, ...], with zeros after each.
class SequenceBatch {
 public:
  SequenceBatch(std::span<const int64_t> lengths, int64_t multiple, at::Device device)
      : sequences_(std::ssize(lengths)),
        length_((std::ranges::max(lengths) + multiple - 1) / multiple * multiple) {
    std::vector<int64_t> places;
    for (int64_t sequence = 0; sequence < sequences_; ++sequence) {
      for (int64_t row = 0; row < lengths[sequence]; ++row) {
        places.push_back(sequence * length_ + row);
      }
    }
    places_ = index_tensor(places, device);
  }

  /// In fp32 at least.
  at::Tensor pad(const at::Tensor& packed) const {
    std::vector<int64_t> sizes = packed.sizes().vec();
    sizes.front() = sequences_ * length_;
    const at::Tensor wide = packed.to(wide_type(packed));
    return wide.new_zeros(sizes).index_copy_(0, places_, wide).unflatten(0, {sequences_, length_});
  }
  at::Tensor pack(const at::Tensor& padded) const {
    return padded.flatten(0, 1).index_select(0, places_);
  }

 private:
  int64_t sequences_;
  int64_t length_;
  at::Tensor places_;
};

/// Before the SiLU.
at::Tensor convolved(const at::Tensor& padded, const at::Tensor& taps) {
  const int64_t last = taps.size(0) - 1;
  at::Tensor sum = padded.mul(taps[last]);
  for (int64_t lag = 1; lag <= last; ++lag) {
    sum.slice(1, lag).addcmul_(padded.slice(1, 0, -lag), taps[last - lag]);
  }
  return sum;
}

at::Tensor row_dots(const at::Tensor& x, const at::Tensor& y) {
  return x.mul(y).sum(-1, /*keepdim=*/true);
}

/// Of 1 + `lower`, which is strictly lower triangular. Each round joins pairs of inverted blocks on
/// the diagonal, which is substitution by blocks and needs only products.
at::Tensor unit_lower_inverse(const at::Tensor& lower) {
  const int64_t size = lower.size(-1);
  at::Tensor inverse = at::eye(size, lower.options()).expand_as(lower);
  const at::Tensor index = at::arange(size, lower.options().dtype(at::kInt));
  const at::Tensor differing_bits = index.bitwise_xor(index.unsqueeze(1));
  for (int64_t block = 1; block < size; block *= 2) {
    const at::Tensor between = lower.mul(differing_bits.floor_divide(block).eq(1));
    inverse = inverse.sub(block == 1 ? between : inverse.matmul(between).matmul(inverse));
  }
  return inverse;
}

/// The chunked form. Tensors are [chunks, sequences * value heads, rows, columns], and within a
/// chunk the values that the tokens write are U = (1 + A)^-1 beta (V - into K S).
class ChunkedDelta {
 public:
  ChunkedDelta(const DeltaOperands& x, std::span<const int64_t> lengths)
      : rows_(std::min<int64_t>(delta_chunk_rows,
                                std::bit_ceil<uint64_t>(std::ranges::max(lengths)))),
        heads_(x.value.size(1)),
        group_(heads_ / x.key.size(1)),
        scale_(1 / std::sqrt(static_cast<double>(x.key.size(2)))),
        batch_(lengths, rows_, x.key.device()),
        query_(unit(x.query)),
        key_(unit(x.key)),
        q_(for_value_heads(query_.direction.mul(scale_))),
        k_(for_value_heads(key_.direction)),
        v_(chunked(x.value)),
        beta_(chunked(x.beta.unsqueeze(2))) {
    const at::Tensor total = chunked(x.log_decay.unsqueeze(2)).cumsum(2);
    const at::Tensor last = total.narrow(2, rows_ - 1, 1);
    between_ = total.sub(total.mT()).tril_().exp_().tril_();
    into_ = total.exp();
    out_of_ = last.sub(total).exp_();
    across_ = last.exp();
    keys_ = k_.matmul(k_.mT()).mul_(between_).tril_(-1);
    scores_ = q_.matmul(k_.mT()).mul_(between_);
    inverse_ = unit_lower_inverse(keys_.mul(beta_));
  }

  /// Goes through the chunks, and returns the last state.
  at::Tensor scan(at::Tensor state) {
    if (!state.defined()) state = k_.new_zeros({k_.size(1), k_.size(3), v_.size(3)});
    const at::Tensor fresh = inverse_.matmul(v_.mul(beta_));
    reads_ = inverse_.matmul(k_.mul(beta_.mul(into_)));
    lasting_ = k_.mul(out_of_);
    std::vector<at::Tensor> states;
    std::vector<at::Tensor> written;
    for (int64_t chunk = 0; chunk < k_.size(0); ++chunk) {
      states.push_back(state);
      written.push_back(fresh[chunk].baddbmm(reads_[chunk], state, 1, -1));
      state = state.mul(across_[chunk]).baddbmm_(lasting_[chunk].mT(), written.back());
    }
    states_ = at::stack(states);
    written_ = at::stack(written);
    return state;
  }

  at::Tensor output() const {
    return packed(q_.matmul(states_).mul_(into_).add_(scores_.matmul(written_)));
  }

  void backward(const at::Tensor& gradient, const DeltaOperands& gradients) const {
    const at::Tensor of_output = chunked(gradient.unflatten(1, {heads_, -1}));
    const at::Tensor of_read = of_output.mul(into_);
    const auto [of_written, of_next] = scan_backward(of_output, of_read);
    const at::Tensor of_right = inverse_.mT().matmul(of_written);
    const at::Tensor recalled = k_.matmul(states_);
    const at::Tensor of_recalled = of_right.mul(beta_.mul(into_)).neg_();
    const at::Tensor of_system = of_right.matmul(written_.mT()).neg_();
    const at::Tensor of_scores = of_output.matmul(written_.mT());
    const at::Tensor of_keys = of_system.mul(between_).mul_(beta_).tril_(-1);
    const at::Tensor of_products = of_scores.mul(between_);
    const at::Tensor from_state = of_read.matmul(states_.mT());
    const at::Tensor to_state = written_.matmul(of_next.mT()).mul_(out_of_);

    const at::Tensor of_between = of_scores.mul(scores_).addcmul_(of_system, keys_.mul(beta_));
    const at::Tensor leaving = row_dots(k_, to_state);
    const at::Tensor of_total = of_between.sub(of_between.mT())
                                    .sum(3, true)
                                    .add_(row_dots(q_, from_state))
                                    .add_(row_dots(of_recalled, recalled))
                                    .sub_(leaving);
    const at::Tensor of_last = leaving.sum(2, true).addcmul_(
        across_, of_next.mul(states_).sum(at::IntArrayRef{2, 3}, true));
    gradients.log_decay.copy_(packed(of_total.flip(2).cumsum(2).flip(2).add_(of_last)).squeeze(2));
    gradients.beta.copy_(
        packed(row_dots(of_right, v_.addcmul(recalled, into_, -1)).add_(row_dots(of_system, keys_)))
            .squeeze(2));
    gradients.value.copy_(packed(of_right.mul(beta_)));
    gradients.query.copy_(
        before_unit(query_, from_state.add_(of_products.matmul(k_)).mul_(scale_)));
    gradients.key.copy_(before_unit(key_, to_state.add_(of_recalled.matmul(states_.mT()))
                                              .add_(of_products.mT().matmul(q_))
                                              .add_(of_keys.add(of_keys.mT()).matmul(k_))));
  }

 private:
  struct Unit {
    at::Tensor direction;
    at::Tensor factor;
  };

  static Unit unit(const at::Tensor& x) {
    const at::Tensor wide = x.to(wide_type(x));
    const at::Tensor factor = row_dots(wide, wide).add_(delta_norm_epsilon).rsqrt_();
    return {wide.mul(factor), factor};
  }
  at::Tensor before_unit(const Unit& x, const at::Tensor& by_value_head) const {
    const at::Tensor sum = packed(by_value_head).unflatten(1, {-1, group_}).sum(2);
    return sum.addcmul(x.direction, row_dots(sum, x.direction), -1).mul_(x.factor);
  }
  at::Tensor for_value_heads(const at::Tensor& x) const {
    return chunked(x.unsqueeze(2).expand({-1, -1, group_, -1}).flatten(1, 2));
  }
  /// From and to [tokens, value heads, columns].
  at::Tensor chunked(const at::Tensor& x) const {
    return batch_.pad(x)
        .unflatten(1, {-1, rows_})
        .permute({1, 0, 3, 2, 4})
        .contiguous()
        .flatten(1, 2);
  }
  at::Tensor packed(const at::Tensor& x) const {
    return batch_.pack(x.unflatten(1, {-1, heads_}).permute({1, 0, 3, 2, 4}).flatten(1, 2));
  }

  /// The gradients of each chunk's written values, and of the state after it.
  std::pair<at::Tensor, at::Tensor> scan_backward(const at::Tensor& of_output,
                                                  const at::Tensor& of_read) const {
    const at::Tensor of_written = scores_.mT().matmul(of_output);
    const at::Tensor of_states = q_.mT().matmul(of_read);
    const at::Tensor of_next = of_states.new_zeros(of_states.sizes());
    for (int64_t chunk = k_.size(0) - 1; chunk > 0; --chunk) {
      of_next[chunk - 1].copy_(of_states[chunk]
                                   .addcmul(of_next[chunk], across_[chunk])
                                   .baddbmm_(reads_[chunk].mT(), of_written[chunk], 1, -1));
      of_written[chunk - 1].baddbmm_(lasting_[chunk - 1], of_next[chunk - 1]);
    }
    return {of_written, of_next};
  }

  int64_t rows_;
  int64_t heads_;
  int64_t group_;
  double scale_;
  SequenceBatch batch_;
  Unit query_;
  Unit key_;
  at::Tensor q_;
  at::Tensor k_;
  at::Tensor v_;
  at::Tensor beta_;
  // Decays: from token to token, from the chunk's start, to its end, and over all of it.
  at::Tensor between_;
  at::Tensor into_;
  at::Tensor out_of_;
  at::Tensor across_;
  at::Tensor keys_;     // A, before beta
  at::Tensor scores_;   // of the queries against the keys
  at::Tensor inverse_;  // of 1 + A
  at::Tensor reads_;    // what U loses for the state before it
  at::Tensor lasting_;  // the keys, decayed to the chunk's end
  at::Tensor states_;   // before each chunk
  at::Tensor written_;  // U
};

}  // namespace

at::Tensor causal_convolution(const at::Tensor& x, const at::Tensor& weight,
                              std::span<const int64_t> lengths) {
  const SequenceBatch batch(lengths, weight.size(1), x.device());
  return at::silu(batch.pack(convolved(batch.pad(x), weight.t().to(wide_type(x))))).type_as(x);
}

ConvolutionGradients causal_convolution_backward(const at::Tensor& gradient, const at::Tensor& x,
                                                 const at::Tensor& weight,
                                                 std::span<const int64_t> lengths) {
  const int64_t last = weight.size(1) - 1;
  const SequenceBatch batch(lengths, weight.size(1), x.device());
  const at::Tensor padded = batch.pad(x);
  const at::Tensor taps = weight.t().to(wide_type(x));
  const at::Tensor of_sum = at::silu_backward(batch.pad(gradient), convolved(padded, taps));
  const at::Tensor of_input = of_sum.mul(taps[last]);
  std::vector<at::Tensor> of_taps(last + 1);
  for (int64_t lag = 0; lag <= last; ++lag) {
    const int64_t count = padded.size(1) - lag;
    const at::Tensor later = of_sum.narrow(1, lag, count);
    if (lag > 0) of_input.narrow(1, 0, count).addcmul_(later, taps[last - lag]);
    of_taps[last - lag] = later.mul(padded.narrow(1, 0, count)).sum(at::IntArrayRef{0, 1});
  }
  return {batch.pack(of_input).type_as(x), at::stack(of_taps, 1)};
}

at::Tensor gated_delta_rule(const DeltaOperands& operands, std::span<const int64_t> lengths,
                            const at::Tensor& state) {
  ChunkedDelta delta(operands, lengths);
  const at::Tensor last = delta.scan(state);
  if (state.defined()) state.copy_(last);
  return delta.output().flatten(1).type_as(operands.value);
}

void gated_delta_rule_backward(const at::Tensor& gradient, const DeltaOperands& operands,
                               std::span<const int64_t> lengths, const DeltaOperands& gradients) {
  ChunkedDelta delta(operands, lengths);
  delta.scan({});
  delta.backward(gradient, gradients);
}

}  // namespace actorpp::ops::reference
