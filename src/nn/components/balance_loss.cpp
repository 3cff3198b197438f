#include "nn/components/balance_loss.hpp"

#include <algorithm>

#include "nn/functions.hpp"
#include "nn/model_layer.hpp"
#include "ops/indices.hpp"

namespace actorpp::nn {

BalanceLoss::BalanceLoss(const ModelSpec& model) : coefficient_(model.balance_coefficient) {
  const auto routed = std::ranges::find_if(model.layers, &LayerSpec::moe);
  if (routed != model.layers.end()) router_ = routed->moe->router;
}

void BalanceLoss::add_layer(Pass& pass, Rows rows, const Variable& probabilities,
                            const at::Tensor& choices) {
  std::vector<int64_t> samples;
  for (const Segment& segment : rows) samples.insert(samples.end(), segment.count, segment.sample);
  const at::Tensor sample_of_row = index_tensor(samples, choices.device());
  const at::Tensor& each = probabilities.value;
  const auto by_sample = [&](const at::Tensor& x) -> at::Tensor {
    return x.new_zeros({pass.input(value_names::lengths).numel(), x.size(1)})
        .index_add_(0, sample_of_row, x);
  };
  Variable counts{by_sample(each.new_zeros(each.sizes()).scatter_(1, choices, 1))};
  // The tensor workers' gradients add up, so only the first one's has this loss.
  const ProcessGroup* group = pass.context().tensor_group;
  const int counted = group == nullptr || group->rank() == 0 ? 1 : 0;
  Variable sums = record_function(pass, probabilities, by_sample(each),
                                  [sample_of_row, counted](const at::Tensor& gradient) {
                                    return gradient.mul(counted).index_select(0, sample_of_row);
                                  });
  if (pass.has(router_choices)) {
    counts = join(pass, {pass.get(router_choices), counts}, 1);
    sums = join(pass, {pass.get(router_probabilities), sums}, 1);
  }
  pass.put(router_choices, counts);
  pass.put(router_probabilities, sums);
}

at::Tensor BalanceLoss::operator()(Pass& pass, std::span<const int64_t> lengths) const {
  if (!pass.has(router_choices)) return {};
  const Variable sums = pass.get(router_probabilities);
  at::Tensor counts = pass.get(router_choices).value.to(at::kDouble);
  ProcessGroup* group = pass.context_group();
  if (group != nullptr && !lengths.empty()) counts = group->all_reduce(counts).wait();

  // The loss is linear in the sums, with these slopes.
  const int64_t layers = counts.size(1) / router_.experts;
  const at::Tensor tokens = index_tensor(lengths, counts.device()).to(at::kDouble).unsqueeze(1);
  const auto sequences = pass.input(value_names::step_sequences).item<double>();
  at::Tensor slopes =
      counts.mul(static_cast<double>(router_.experts) / sequences).div_(tokens.square());
  if (router_.sigmoid) {
    slopes.div_(router_.top_k);  // DeepSeek-V3's is a sum over the layers
  } else {
    slopes = slopes.unflatten(1, {layers, router_.experts})
                 .sum(1)
                 .div_(layers * layers)
                 .repeat({1, layers});
  }
  if (sums.requires_grad()) {
    const double weight = coefficient_ * pass.context().loss_scale;
    pass.tape().seed(sums.slot, slopes.mul(weight).type_as(sums.value));
  }
  return slopes.mul(sums.value).sum();
}

}  // namespace actorpp::nn
