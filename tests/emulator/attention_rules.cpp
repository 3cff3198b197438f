// Flash and memory-efficient attention. Their host code checks types, head sizes and the
// capability. What the kernels assume beyond that is taken from mem_eff_attention/kernel_forward.h
// and kernel_backward.h, which come with LibTorch's headers, and from flash_attn/flash_api.cpp.
#include <ATen/ops/tensor.h>

#include <cmath>

#include "tests/emulator/rules.hpp"

namespace emulator {
namespace {

constexpr int64_t statistics_multiple = 32;  // kAlignLSE
enum Mask : int64_t { None, CausalFromTopLeft, CausalFromBottomRight };

/// Where one sequence lies in tensors that are [batch, rows, heads, width] or [rows, heads, width].
struct Sequence {
  int64_t index = 0;
  int64_t batch = 0;
  int64_t first_query = 0;
  int64_t queries = 0;
  int64_t first_key = 0;
  int64_t keys = 0;

  at::Tensor rows(const at::Tensor& x, int64_t first, int64_t count) const {
    return (x.dim() == 4 ? x[batch] : x).narrow(0, first, count).transpose(0, 1);
  }
  at::Tensor query_rows(const at::Tensor& x) const { return rows(x, first_query, queries); }
  at::Tensor key_rows(const at::Tensor& x) const { return rows(x, first_key, keys); }
  /// Of [heads, all queries] or [sequences, heads, queries].
  at::Tensor statistics(const at::Tensor& x) const {
    return (x.dim() == 2 ? x.narrow(1, first_query, queries) : x[index].narrow(1, 0, queries))
        .unsqueeze(2);
  }
  /// The memory-efficient kernels keep infinity here, in place of bounds checks.
  at::Tensor padding(const at::Tensor& statistics) const {
    return statistics[index].narrow(1, queries, -queries & (statistics_multiple - 1));
  }
};

/// The arguments of either operator, in fp32.
class Attention {
 public:
  explicit Attention(Call& call)
      : flash(call.has("is_causal")),
        query(call.wide("query")),
        key(call.wide("key")),
        value(call.wide("value")),
        scale(call["scale"].toOptional<double>().value_or(1 / std::sqrt(query.size(-1)))),
        bias_(call.tensor("bias")),
        type_(call.tensor("query").scalar_type()),
        mask_(!flash                       ? call["custom_mask_type"].toInt()
              : call["is_causal"].toBool() ? CausalFromBottomRight
                                           : None),
        keep_(1 - call["dropout_p"].toDouble()) {
    for (const char* name : {"query", "key", "value"}) expect_aligned(call, name);
    for (const char* name :
         {"window_size", "window_size_right", "seqlen_k", "seqused_k", "alibi_slopes"}) {
      TORCH_CHECK(!call.has(name) || call[name].isNone(), name, " is not emulated");
    }
    if (flash) keys_before_ = call["window_size_left"].toOptional<int64_t>().value_or(-1);
    find_sequences(call);
  }

  at::Tensor for_each_head(const Sequence& sequence, const at::Tensor& x) const {
    return sequence.key_rows(x).repeat_interleave(query.size(-2) / x.size(-2), 0);
  }
  at::Tensor scores(const Sequence& sequence) const {
    at::Tensor result =
        sequence.query_rows(query).bmm(for_each_head(sequence, key).mT()).mul_(scale);
    if (bias_.defined()) result.add_(bias_[sequence.batch]);
    if (mask_ == None) return result;
    const int64_t diagonal = mask_ == CausalFromBottomRight ? sequence.keys - sequence.queries : 0;
    if (keys_before_ >= 0) {
      const at::Tensor all = result.new_ones({sequence.queries, sequence.keys}, at::kBool);
      result.masked_fill_(all.tril_(diagonal - keys_before_ - 1), -INFINITY);
    }
    return result.masked_fill_(
        result.new_ones({sequence.queries, sequence.keys}, at::kBool).triu_(diagonal + 1),
        -INFINITY);
  }
  /// What dropout multiplies the probabilities by.
  at::Tensor factors(const at::Tensor& like, const at::Generator& generator) const {
    if (keep_ == 1) return like.new_ones({});
    return like.new_empty(like.sizes()).bernoulli_(keep_, generator).div_(keep_);
  }
  /// The tensor cores take the probabilities, and the scores' gradients, in the operands' type.
  at::Tensor rounded(const at::Tensor& x) const { return x.to(type_).to(at::kFloat); }

  bool flash;
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  double scale;
  std::vector<Sequence> sequences;
  int64_t longest = 0;  // of the queries, as the caller has stated it

 private:
  void find_sequences(Call& call) {
    const at::Tensor query_starts = call.tensor(flash ? "cum_seq_q" : "cu_seqlens_q");
    const at::Tensor key_starts = call.tensor(flash ? "cum_seq_k" : "cu_seqlens_k");
    if (!query_starts.defined()) {
      longest = query.size(1);
      for (int64_t batch = 0; batch < query.size(0); ++batch) {
        sequences.push_back({batch, batch, 0, longest, 0, key.size(1)});
      }
      return;
    }
    longest = call[flash ? "max_q" : "max_seqlen_q"].toInt();
    const auto longest_keys = call[flash ? "max_k" : "max_seqlen_k"].toOptional<int64_t>();
    TORCH_CHECK(!flash || longest > 1 || query.size(1) == key.size(1),
                "at max_q = 1 the kernel regroups the heads, which is not emulated");
    const int* queries = query_starts.const_data_ptr<int>();
    const int* keys = key_starts.const_data_ptr<int>();
    for (int64_t index = 0; index + 1 < query_starts.numel(); ++index) {
      const Sequence& added = sequences.emplace_back(
          Sequence{index, 0, queries[index], queries[index + 1] - queries[index], keys[index],
                   keys[index + 1] - keys[index]});
      TORCH_CHECK(added.queries <= longest && added.keys <= longest_keys.value_or(added.keys),
                  "a sequence is longer than the stated maximum, which sizes the grid");
    }
  }

  at::Tensor bias_;
  at::ScalarType type_;
  int64_t mask_;
  double keep_;
  int64_t keys_before_ = -1;  // that a query sees; -1 is all
};

at::Tensor unwritten(const at::Tensor& like) { return like.new_full(like.sizes(), NAN); }

at::Generator forwards_generator(Call& call) {
  if (call["dropout_p"].toDouble() == 0) return {};
  if (call.has("rng_state")) {
    const auto* state = static_cast<const uint64_t*>(call.tensor("rng_state").const_data_ptr());
    return generator_at(state[0], state[1]);
  }
  return generator_at(call.tensor("philox_seed").item<int64_t>(),
                      call.tensor("philox_offset").item<int64_t>());
}

}  // namespace

Tensors attention_forward(Call& call) {
  const Attention attention(call);
  const at::Tensor& query = attention.query;
  std::vector<int64_t> sizes = query.sizes().vec();
  sizes.back() = attention.value.size(-1);
  const at::Tensor output = query.new_full(sizes, NAN);
  const int64_t length =
      attention.longest + (attention.flash ? 0 : -attention.longest & (statistics_multiple - 1));
  const at::Tensor statistics =
      query.dim() == 3
          ? query.new_full({query.size(1), query.size(0)}, NAN)
          : query.new_full({std::ssize(attention.sequences), query.size(2), length}, NAN);
  const at::Generator generator = generator_at(call.seed, call.offset);
  for (const Sequence& sequence : attention.sequences) {
    const at::Tensor scores = attention.scores(sequence);
    // A query that sees no key gets zeros, and the two kernels mark it differently.
    const at::Tensor log_sums = scores.logsumexp(2, true);
    log_sums.masked_fill_(log_sums.isneginf(), attention.flash ? INFINITY : 0);
    const at::Tensor probabilities =
        scores.sub(log_sums).exp_().mul_(attention.factors(scores, generator));
    sequence.statistics(statistics).copy_(log_sums);
    if (!attention.flash) sequence.padding(statistics).fill_(INFINITY);
    sequence.query_rows(output).copy_(
        attention.rounded(probabilities).bmm(attention.for_each_head(sequence, attention.value)));
  }
  if (!attention.flash)
    return {output, call["compute_log_sumexp"].toBool() ? statistics : at::Tensor()};
  const auto state = {static_cast<int64_t>(call.seed), static_cast<int64_t>(call.offset)};
  return {output, statistics, at::tensor(state, at::kLong).view(at::kUInt64)};
}

// Like the kernels, it trusts the output and the statistics that it is given.
Tensors attention_backward(Call& call) {
  const Attention attention(call);
  const at::Tensor statistics = call.tensor("logsumexp");
  const at::Tensor output = call.tensor("out");
  const at::Tensor gradient = call.wide(attention.flash ? "grad_out" : "grad_out_");
  if (attention.flash) expect_dense(call, "logsumexp");
  TORCH_CHECK(
      attention.flash || output.size(1) == 1 || output.stride(1) == output.size(2) * output.size(3),
      "the kernel reads the rows of out as dense, and they are not");
  TORCH_CHECK(statistics.size(-1) == 1 || statistics.stride(-1) == 1,
              "the kernel reads the rows of logsumexp as dense, and they are not");

  Tensors results = {
      unwritten(attention.query), unwritten(attention.key), unwritten(attention.value), {}};
  if (!attention.flash && call["bias_requires_grad"].toBool())
    results[3] = unwritten(call.wide("bias"));
  const at::Generator generator = forwards_generator(call);
  for (const Sequence& sequence : attention.sequences) {
    TORCH_CHECK(attention.flash || sequence.padding(statistics).isposinf().all().item<bool>(),
                "the kernel needs infinity in the padding of logsumexp");
    const at::Tensor of_output = sequence.query_rows(gradient);
    const at::Tensor probabilities =
        attention.scores(sequence).sub_(sequence.statistics(statistics)).exp_();
    const at::Tensor factors = attention.factors(probabilities, generator);
    const at::Tensor of_probabilities =
        of_output.bmm(attention.for_each_head(sequence, attention.value).mT()).mul_(factors);
    const at::Tensor totals = of_output.mul(sequence.query_rows(output)).sum(2, true);
    const at::Tensor of_scores = attention.rounded(probabilities.mul(of_probabilities.sub(totals)));
    const auto by_key_head = [&](const at::Tensor& x) {
      return attention.rounded(x).unflatten(0, {attention.key.size(-2), -1}).sum(1);
    };
    sequence.query_rows(results[0])
        .copy_(
            of_scores.bmm(attention.for_each_head(sequence, attention.key)).mul_(attention.scale));
    sequence.key_rows(results[1])
        .copy_(by_key_head(
            of_scores.mT().bmm(sequence.query_rows(attention.query)).mul_(attention.scale)));
    sequence.key_rows(results[2])
        .copy_(by_key_head(attention.rounded(probabilities.mul(factors)).mT().bmm(of_output)));
    if (results[3].defined()) results[3][sequence.batch].copy_(of_scores);
  }
  return results;
}

}  // namespace emulator
