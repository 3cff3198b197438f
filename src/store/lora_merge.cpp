#include "store/lora_merge.hpp"

#include <ATen/ops/empty.h>

#include <map>
#include <string>
#include <utility>

#include "spec/components/components.hpp"
#include "spec/lora.hpp"
#include "store/folder_names.hpp"
#include "store/nf4_source.hpp"

namespace actorpp {
namespace {

class MergedWeights final : public TensorSource {
 public:
  MergedWeights(const ModelSpec& adapted, std::shared_ptr<const TensorSource> base,
                std::shared_ptr<const TensorSource> adapters, double head_scale)
      : base_(rounded_to_nf4(std::move(base))),
        adapters_(std::move(adapters)),
        scale_(adapter_scale(*adapted.lora)),
        head_scale_(head_scale),
        transposed_linears_(adapted.transposed_linears) {
    for (const LayerSpec& layer : adapted.layers) {
      if (layer.moe == nullptr) continue;
      const ExpertsSpec& experts = layer.moe->experts;
      transposed_experts_ = experts.clamped.has_value();
      for (const std::string& matrix : {experts.gate_up(), experts.down()}) {
        const std::string adapter = expert_adapter(*adapted.lora, layer, matrix);
        if (!adapter.empty()) expert_adapters_[layer.prefix + matrix] = layer.prefix + adapter;
      }
    }
    for (const BucketSpec& bucket : adapted.buckets) {
      for (const ParameterSpec& parameter : bucket.tensors()) {
        parameters_[parameter.name] = parameter;
        for (const std::string& alias : parameter.aliases) parameters_[alias] = parameter;
      }
    }
  }

  bool has(const ParameterSpec& parameter, std::string_view slot) const override {
    return slot == weight_slot && parameters_.contains(parameter.name);
  }

  void read(const ParameterSpec& parameter, std::string_view slot, int64_t first,
            const at::Tensor& into) const override {
    TORCH_CHECK(into.numel() == parameter.elements(), "only whole weights are merged");
    const ParameterSpec& adapted = parameters_.at(parameter.name);
    (adapted.saved_with_adapter ? adapters_ : base_)->read(adapted, slot, first, into);
    if (const auto found = expert_adapters_.find(parameter.name); found != expert_adapters_.end()) {
      return merge_experts(found->second, into.view(parameter.shape));
    }
    const std::string module = parameter.name.substr(0, parameter.name.rfind('.'));
    if (!parameter.name.ends_with(".weight") || !parameters_.contains(module + ".lora_A.weight")) {
      return;
    }
    const at::Tensor down = factor(module + ".lora_A.weight", into);
    const at::Tensor up = factor(module + ".lora_B.weight", into);
    const at::Tensor weight = into.view(parameter.shape);
    const bool transposed = transposed_linears_ && parameter.name != folder_names::head;
    const at::Tensor rows = (transposed ? weight.t() : weight).addmm_(up, down, 1, scale_);
    if (parameters_.contains(module + magnitude_suffix)) {
      rows.mul_(factor(module + magnitude_suffix, into).div_(rows.norm(2, 1)).unsqueeze(1));
    }
    if (parameter.name == folder_names::head) weight.mul_(head_scale_);
  }

 private:
  void merge_experts(const std::string& module, const at::Tensor& stack) const {
    const int64_t experts = stack.size(0);
    const at::Tensor down = factor(module + ".lora_A.weight", stack).unflatten(0, {experts, -1});
    const at::Tensor up = factor(module + ".lora_B.weight", stack).unflatten(1, {-1, experts});
    (transposed_experts_ ? stack.mT() : stack).baddbmm_(up.permute({2, 0, 1}), down, 1, scale_);
  }

  at::Tensor factor(const std::string& name, const at::Tensor& like) const {
    const ParameterSpec& parameter = parameters_.at(name);
    const at::Tensor values = at::empty({parameter.elements()}, like.options());
    adapters_->read(parameter, weight_slot, 0, values);
    return values.view(parameter.shape);
  }

  std::shared_ptr<const TensorSource> base_;
  std::shared_ptr<const TensorSource> adapters_;
  double scale_;
  double head_scale_;
  bool transposed_linears_;
  bool transposed_experts_ = false;
  std::map<std::string, std::string> expert_adapters_;  // by the stack that each adapts
  std::map<std::string, ParameterSpec> parameters_;     // by name and by alias
};

}  // namespace

std::shared_ptr<const TensorSource> merge_adapters(const ModelSpec& adapted,
                                                   std::shared_ptr<const TensorSource> base,
                                                   std::shared_ptr<const TensorSource> adapters,
                                                   double head_scale) {
  return std::make_shared<MergedWeights>(adapted, std::move(base), std::move(adapters), head_scale);
}

}  // namespace actorpp
