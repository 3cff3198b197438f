#include <ATen/ops/cat.h>

#include <numeric>

#include "device/device.hpp"
#include "nn/components/experts.hpp"
#include "nn/components/linear.hpp"
#include "nn/components/router.hpp"
#include "nn/functions.hpp"
#include "nn/model_layer.hpp"
#include "nn/parallel/exchange.hpp"
#include "ops/experts.hpp"

namespace actorpp::nn {
namespace {

/// The sizes of an expert-parallel exchange. Making it is the layer's one wait for the device.
struct ExpertTraffic {
  ExpertTraffic(ProcessGroup& group, const Routing& routing) {
    const int64_t members = group.size();
    const int64_t experts = routing.counts.numel() / members;
    std::vector<ProcessGroup::Outgoing> sends;
    std::vector<ProcessGroup::Incoming> receives;
    for (int member = 0; member < members; ++member) {
      sends.emplace_back(member, routing.counts.narrow(0, member * experts, experts));
      receives.push_back({member, {experts}});
    }
    const at::Tensor arriving =
        at::cat(group.all_to_all(std::move(sends), receives, routing.counts.options()).wait_all());
    counts = arriving.view({members, experts}).sum(0);
    const at::Tensor both = download_now(at::cat({routing.counts, arriving}));
    const std::span<const int64_t> numbers(both.const_data_ptr<int64_t>(), both.numel());
    for (int64_t part = 0; part < 2 * members; ++part) {
      const auto run = numbers.subspan(part * experts, experts);
      (part < members ? sent : received).counts.push_back(std::reduce(run.begin(), run.end()));
    }
    TORCH_CHECK(std::reduce(sent.counts.begin(), sent.counts.end()) == routing.tokens.numel(),
                "the experts' counts do not add up to the tokens' choices, as on a device that "
                "computes no values");
    if (experts > 1) sort_by_expert(numbers.last(members * experts), experts);
  }

  /// Rows arrive by member, and within each by expert.
  void sort_by_expert(std::span<const int64_t> arriving, int64_t experts) {
    const std::vector<int64_t> starts = starts_of(arriving);
    for (int64_t expert = 0; expert < experts; ++expert) {
      for (size_t run = expert; run < arriving.size(); run += experts) {
        for (int64_t row = 0; row < arriving[run]; ++row) by_expert.push_back(starts[run] + row);
      }
    }
    by_member.resize(by_expert.size());
    for (int64_t row = 0; row < std::ssize(by_expert); ++row) by_member[by_expert[row]] = row;
  }

  Division sent;
  Division received;
  at::Tensor counts;               // of this worker's experts, on the device
  std::vector<int64_t> by_expert;  // the two orders; empty where they are the same
  std::vector<int64_t> by_member;
};

class Moe final : public Branch {
 public:
  Moe(const LayerWeights& weights, const MoeSpec& spec)
      : router_(weights, spec.router), experts_(weights, spec.experts) {
    if (spec.shared) {
      shared_ = {Linear(weights, spec.shared->input), Linear(weights, spec.shared->output),
                 activation_of(spec.shared->nonlinearity)};
    }
    if (spec.shared_gate) shared_gate_.emplace(weights, *spec.shared_gate);
  }

  Variable forward(Pass& pass, const TensorRows& rows, const Variable& x,
                   const Variable& residual) const override {
    const Variable all = enter_tensor_parallel(pass, rows, x);
    const Routing routing = router_(pass, all);
    // Tensor workers add the residual as they reduce.
    const Variable rest = add_shared(pass, all, rows.group == nullptr ? residual : Variable{});
    Variable sum =
        combine(pass, run_experts(pass, dispatch(pass, all, routing), routing), routing, rest);
    sum.rows = all.rows;
    return rows.group == nullptr ? sum : reduce_from_tensor_parallel(pass, rows, sum, residual);
  }

 private:
  struct Shared {
    Linear input;
    Linear output;
    ops::Activation activation;
  };

  Variable add_shared(Pass& pass, const Variable& x, const Variable& residual) const {
    if (!shared_) return residual;
    const Variable inner =
        activate(pass, shared_->input(pass, x), shared_->activation, /*gated=*/true);
    if (!shared_gate_) return shared_->output(pass, inner, residual);
    const Variable output = shared_->output(pass, inner);
    const Variable gated = sigmoid_gate(pass, output, (*shared_gate_)(pass, x));
    return residual.value.defined() ? add(pass, gated, residual) : gated;
  }

  static Variable dispatch(Pass& pass, const Variable& x, const Routing& routing) {
    Variable rows{x.value.index_select(0, routing.tokens)};
    if (!x.requires_grad()) return rows;
    pass.tape().record(
        rows, [slots = routing.slots, slot = x.slot](Tape& tape, const at::Tensor& gradient) {
          tape.collected(slot) = ops::mix_rows(gradient, slots, {}, tape.collected(slot));
        });
    return rows;
  }

  Variable run_experts(Pass& pass, Variable rows, const Routing& routing) const {
    ProcessGroup* group = pass.context().expert_group;
    if (group == nullptr) return experts_(pass, rows, routing.counts);
    const ExpertTraffic traffic(*group, routing);
    rows = exchange(pass, *group, rows, traffic.sent, traffic.received);
    if (!traffic.by_expert.empty()) rows = reorder(pass, rows, 0, traffic.by_expert);
    rows = experts_(pass, rows, traffic.counts);
    if (!traffic.by_member.empty()) rows = reorder(pass, rows, 0, traffic.by_member);
    return exchange(pass, *group, rows, traffic.received, traffic.sent);
  }

  static Variable combine(Pass& pass, const Variable& rows, const Routing& routing,
                          const Variable& addend) {
    const Variable& weights = routing.weights;
    Variable sum{ops::mix_rows(rows.value, routing.slots, weights.value, addend.value)};
    if (!rows.requires_grad() && !weights.requires_grad() && !addend.requires_grad()) return sum;
    pass.tape().record(
        sum, [mixed = weights.requires_grad() ? rows.value : at::Tensor(), slots = routing.slots,
              factors = weights.value, rows_slot = rows.slot, weights_slot = weights.slot,
              skip = addend.slot](Tape& tape, const at::Tensor& gradient) {
          const ops::MixGradients of = ops::mix_rows_backward(gradient, mixed, slots, factors);
          tape.accumulate(skip, gradient);
          tape.accumulate(rows_slot, of.rows);
          tape.accumulate(weights_slot, of.weights);
        });
    return sum;
  }

  Router router_;
  Experts experts_;
  std::optional<Shared> shared_;
  std::optional<Linear> shared_gate_;
};

}  // namespace

std::unique_ptr<Branch> instantiate(const LayerWeights& weights, const MoeSpec& spec) {
  return std::make_unique<Moe>(weights, spec);
}

}  // namespace actorpp::nn
