#include "store/starting_weights.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <map>

#include "ops/ops.hpp"
#include "ops/random_bits.hpp"
#include "spec/lora.hpp"
#include "store/nf4_source.hpp"
#include "store/shards.hpp"

namespace actorpp {
namespace {

class FirstOf final : public TensorSource {
 public:
  explicit FirstOf(TensorSources sources) : sources_(std::move(sources)) {}

  bool has(const ParameterSpec& parameter, std::string_view slot) const override {
    return find(parameter, slot) != nullptr;
  }

  void read(const ParameterSpec& parameter, std::string_view slot, int64_t first,
            const at::Tensor& into) const override {
    const TensorSource* source = find(parameter, slot);
    TORCH_CHECK(source != nullptr, "no source has the ", slot, " of ", parameter.name);
    source->read(parameter, slot, first, into);
  }

 private:
  const TensorSource* find(const ParameterSpec& parameter, std::string_view slot) const {
    const auto found = std::ranges::find_if(
        sources_, [&](const auto& source) { return source->has(parameter, slot); });
    return found == sources_.end() ? nullptr : found->get();
  }

  TensorSources sources_;
};

class OnlyWeights final : public TensorSource {
 public:
  explicit OnlyWeights(std::shared_ptr<const TensorSource> saved) : saved_(std::move(saved)) {}

  bool has(const ParameterSpec& parameter, std::string_view slot) const override {
    return slot == weight_slot && saved_->has(parameter, slot);
  }

  void read(const ParameterSpec& parameter, std::string_view slot, int64_t first,
            const at::Tensor& into) const override {
    saved_->read(parameter, slot, first, into);
  }

 private:
  std::shared_ptr<const TensorSource> saved_;
};

/// What a run starts with where nothing is stored.
class InitialValues final : public TensorSource {
 public:
  explicit InitialValues(uint64_t seed) : seed_(seed) {}

  bool has(const ParameterSpec& /*parameter*/, std::string_view /*slot*/) const override {
    return true;
  }

  void read(const ParameterSpec& parameter, std::string_view slot, int64_t first,
            const at::Tensor& into) const override {
    const Initializer& rule = parameter.initializer;
    if (slot != weight_slot || rule.kind == Initializer::Kind::Constant) {
      into.fill_(slot == weight_slot ? rule.value : 0);
    } else {
      draw(rule, ops::random_key(seed_, parameter.name), first, into);
    }
    if (slot == weight_slot && rule.kind == Initializer::Kind::LogOfUniform) {
      constexpr double least = 0.01;
      into.abs_().mul_(1 - least / rule.value).add_(least).log_();
    }
    if (!rule.zero_row) return;
    const int64_t width = parameter.whole_shape().back();
    const Range zeros = overlap({*rule.zero_row * width, width}, {first, into.numel()});
    if (zeros.count > 0) into.narrow(0, zeros.first - first, zeros.count).zero_();
  }

 private:
  static void draw(const Initializer& rule, uint64_t key, int64_t first, const at::Tensor& into) {
    const auto fill = rule.kind == Initializer::Kind::Normal ? ops::fill_normal : ops::fill_uniform;
    int64_t done = 0;
    for (const auto& [rows, columns] : rectangles_of({first, into.numel()}, ops::fill_row_length)) {
      const at::Tensor values = into.narrow(0, done, rows.count * columns.count);
      // A fill starts at the start of a row.
      const at::Tensor drawn =
          columns.first == 0 ? values : values.new_empty({columns.first + columns.count});
      fill(drawn, ops::key_from(key, rows.first, 0), rule.value);
      if (columns.first > 0) values.copy_(drawn.narrow(0, columns.first, columns.count));
      done += values.numel();
    }
  }

  uint64_t seed_;
};

/// DoRA's magnitudes start as the norms of the base's rows, so that the model starts as its base.
class InitialMagnitudes final : public TensorSource {
 public:
  InitialMagnitudes(const ModelSpec& model, std::shared_ptr<const TensorSource> base)
      : base_(std::move(base)), transposed_(model.transposed_linears) {
    for (const ParameterSpec* weight : model.list_parameters(/*adapters=*/false)) {
      if (!weight->name.ends_with(".weight")) continue;
      weights_[weight->name.substr(0, weight->name.rfind('.')) + magnitude_suffix] = weight;
    }
  }

  bool has(const ParameterSpec& parameter, std::string_view slot) const override {
    return slot == weight_slot && weights_.contains(parameter.name);
  }

  void read(const ParameterSpec& parameter, std::string_view slot, int64_t first,
            const at::Tensor& into) const override {
    const ParameterSpec& weight = *weights_.at(parameter.name);
    const int64_t width = weight.whole_shape().back();
    const auto rows = [&](int64_t row, int64_t count) {
      const at::Tensor values = into.new_empty({count * width});
      base_->read(weight, slot, row * width, values);
      return values.view({count, width});
    };
    if (transposed_) {
      into.copy_(rows(0, weight.whole_shape().front()).norm(2, 0).narrow(0, first, into.numel()));
      return;
    }
    constexpr int64_t band_rows = 256;
    for (const at::Tensor& norms : into.split(band_rows)) {
      norms.copy_(rows(first, norms.numel()).norm(2, 1));
      first += norms.numel();
    }
  }

 private:
  std::shared_ptr<const TensorSource> base_;
  bool transposed_;
  std::map<std::string, const ParameterSpec*> weights_;  // by their magnitudes' names
};

}  // namespace

std::shared_ptr<const TensorSource> first_of(TensorSources sources) {
  return std::make_shared<FirstOf>(std::move(sources));
}

std::shared_ptr<const TensorSource> without_optimizer_state(
    std::shared_ptr<const TensorSource> saved) {
  return std::make_shared<OnlyWeights>(std::move(saved));
}

std::shared_ptr<const TensorSource> starting_weights(const ModelSpec& model, TensorSources stored,
                                                     uint64_t seed) {
  const auto given = first_of(std::move(stored));
  const auto initial = std::make_shared<InitialValues>(seed);
  auto plain = with_block_maxima(first_of({given, initial}));
  if (!model.lora || !model.lora->dora) return plain;
  return first_of(
      {given, std::make_shared<InitialMagnitudes>(model, rounded_to_nf4(plain)), plain});
}

}  // namespace actorpp
