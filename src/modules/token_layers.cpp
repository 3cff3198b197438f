#include "modules/token_layers.hpp"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <utility>

#include "base/value_names.hpp"
#include "modules/trace.hpp"
#include "nn/components/scored_rows.hpp"
#include "objective/cross_entropy.hpp"

namespace actorpp::modules {
namespace {

std::span<const int64_t> host_integers(const Values& values, std::string_view name) {
  const at::Tensor& tensor = values.find(name)->tensor;
  return {tensor.const_data_ptr<int64_t>(), static_cast<size_t>(tensor.numel())};
}

/// For each packed token, its place in padded rows of `width`.
std::vector<int64_t> padded_places(std::span<const int64_t> lengths, int64_t width) {
  std::vector<int64_t> places;
  for (int64_t first = 0; const int64_t length : lengths) {
    for (int64_t place = first; place < first + length; ++place) places.push_back(place);
    first += width;
  }
  return places;
}

class PaddedTokens final : public LayerInstance {
 public:
  explicit PaddedTokens(std::unique_ptr<LayerInstance> embedding)
      : embedding_(std::move(embedding)) {}

  ForwardResult forward(const Values& inputs, const Context& context) const override {
    // Many models take a single token for a step of decoding.
    constexpr int64_t least_width = 2;
    const auto lengths = host_integers(inputs, value_names::lengths);
    const int64_t width = std::max(least_width, std::ranges::max(lengths));
    const at::Tensor tokens = inputs.at(value_names::tokens);
    const at::Tensor padded = tokens.new_zeros({std::ssize(lengths), width});
    padded.view({-1}).index_copy_(0, index_tensor(padded_places(lengths, width), at::kCPU), tokens);
    Values values = inputs;
    values.erase(value_names::tokens);
    // The replicas' buffers are weighted by it.
    const auto targets = host_integers(inputs, value_names::targets);
    const int64_t scored = std::ssize(targets) - std::ranges::count(targets, value_names::unscored);
    values.set(value_names::scored, at::scalar_tensor(scored, at::kLong));
    values.set(std::string(user_prefix) + "input_ids", padded);
    return embedding_->forward(values, context);
  }

 private:
  std::unique_ptr<LayerInstance> embedding_;
};

class CrossEntropy final : public LayerInstance {
 public:
  explicit CrossEntropy(std::unique_ptr<LayerInstance> head) : head_(std::move(head)) {}

  ForwardResult forward(const Values& inputs, const Context& context) const override {
    const auto lengths = host_integers(inputs, value_names::lengths);
    const std::vector<nn::Segment> samples = nn::whole_samples(lengths);
    nn::ScoredRows scored =
        nn::scored_rows(host_integers(inputs, value_names::targets), lengths, samples);
    ForwardResult result;
    Values& outputs = result.outputs;
    outputs.set(value_names::scored, at::scalar_tensor(std::ssize(scored.indices), at::kLong));
    outputs.set(value_names::loss, at::scalar_tensor(0, at::kDouble));
    outputs.set(value_names::correct, at::scalar_tensor(0, at::kLong));
    if (scored.indices.empty()) return result;

    ForwardResult head = head_->forward(inputs, context);
    const std::string name = std::string(user_prefix) + "logits";
    const at::Tensor logits = std::exchange(head.outputs, {}).at(name);
    const std::vector<int64_t> places = padded_places(lengths, logits.size(1));
    for (int64_t& index : scored.indices) index = places[index];
    const at::Tensor rows = index_tensor(scored.indices, logits.device());
    const ScoredLogits given{logits.flatten(0, 1).index_select(0, rows), scored.targets,
                             Range{0, logits.size(2)}};
    if (context.mode == Mode::Evaluate) {
      const at::Tensor ids = likeliest_ids(given);
      outputs.set(value_names::correct, ids.eq(index_tensor(given.targets, ids.device())).sum());
      if (context.predicts) {
        outputs.set(value_names::predicted_rows,
                    nn::describe_rows(scored, host_integers(inputs, value_names::samples)));
        outputs.set(value_names::predictions,
                    at::stack({ids.to(at::kDouble), token_losses(given)}, 1));
      }
    }
    outputs.set(value_names::loss,
                cross_entropy(given, inputs.at(value_names::loss_scale).item<double>()));
    if (!head.backward) return result;
    result.backward = make_backward(
        [name, rows, of_rows = given.logits, sizes = logits.sizes().vec(),
         graph = std::move(head.backward)](const Values& /*none*/, WeightWork* deferred) mutable {
          const at::Tensor gradient = of_rows.new_zeros(sizes);
          gradient.flatten(0, 1).index_copy_(0, rows, std::exchange(of_rows, {}));
          Values gradients;
          gradients.set(name, gradient);
          return graph->run(gradients, deferred);
        });
    return result;
  }

 private:
  std::unique_ptr<LayerInstance> head_;
};

}  // namespace

std::unique_ptr<LayerInstance> with_padded_tokens(std::unique_ptr<LayerInstance> embedding) {
  return std::make_unique<PaddedTokens>(std::move(embedding));
}

std::unique_ptr<LayerInstance> with_cross_entropy(std::unique_ptr<LayerInstance> head) {
  return std::make_unique<CrossEntropy>(std::move(head));
}

}  // namespace actorpp::modules
