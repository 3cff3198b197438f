#include "runtime/client_batch.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <span>
#include <vector>

#include "actorpp/error.hpp"
#include "base/value_names.hpp"
#include "data/microbatch.hpp"

namespace actorpp {
namespace {

using value_names::unscored;

[[noreturn]] void refuse(const std::string& name, const std::string& problem) {
  throw InputError(fmt::format("the batch's \"{}\": {}", name, problem));
}

/// Undefined if the batch has none.
at::Tensor matrix(const Batch& batch, const std::string& name, int64_t seq_len) {
  const auto found = batch.find(name);
  if (found == batch.end()) return {};
  const at::Tensor& given = found->second;
  if (!given.defined() || given.dim() != 2 || given.numel() == 0 || given.is_floating_point()) {
    refuse(name, "must be whole numbers in the shape [samples, tokens], and not empty");
  }
  if (given.size(1) > seq_len) {
    refuse(name, fmt::format("has {} tokens a sample; raise data.seq_len, which is {}",
                             given.size(1), seq_len));
  }
  return given.to(at::kCPU, at::kLong).contiguous();
}

std::span<const int64_t> row(const at::Tensor& matrix, int64_t index) {
  return {matrix.const_data_ptr<int64_t>() + index * matrix.size(1),
          static_cast<size_t>(matrix.size(1))};
}

size_t unmasked_length(std::span<const int64_t> mask) {
  const auto padding = std::ranges::find(mask, 0);
  if (padding == mask.begin() ||
      std::any_of(padding, mask.end(), [](int64_t on) { return on != 0; })) {
    refuse("attention_mask", "each row must be ones and then zeros; pad on the right");
  }
  return padding - mask.begin();
}

class TokenBatch final : public Samples {
 public:
  TokenBatch(const ModelSpec& model, int64_t seq_len, const Batch& batch) : model_(&model) {
    for (const auto& [name, tensor] : batch) {
      if (name == "input_ids" || name == "labels" || name == "attention_mask") continue;
      refuse(name, "a built-in model takes only input_ids, labels and attention_mask");
    }
    const at::Tensor ids = matrix(batch, "input_ids", seq_len);
    const at::Tensor labels = matrix(batch, "labels", seq_len);
    const at::Tensor mask = matrix(batch, "attention_mask", seq_len);
    if (!ids.defined()) refuse("input_ids", "is missing");
    if (model.encoder_decoder && !labels.defined()) refuse("labels", "T5 needs them as its target");
    const std::string misfit = fmt::format("does not fit input_ids' shape, {}", ids.sizes().vec());
    if (mask.defined() && mask.sizes() != ids.sizes()) refuse("attention_mask", misfit);
    if (labels.defined() &&
        (model.encoder_decoder ? labels.size(0) != ids.size(0) : labels.sizes() != ids.sizes())) {
      refuse("labels", misfit);
    }
    for (int64_t index = 0; index < ids.size(0); ++index) {
      const size_t length = mask.defined() ? unmasked_length(row(mask, index)) : ids.size(1);
      const auto targets = row(labels.defined() ? labels : ids, index);
      data::Sample& sample = samples_.emplace_back();
      sample.tokens = tokens_of("input_ids", row(ids, index).first(length));
      sample.labels = tokens_of("labels", model.encoder_decoder ? targets : targets.first(length));
    }
  }

  int64_t samples() const override { return std::ssize(samples_); }
  std::string fingerprint() const override { return {}; }
  int64_t scored_tokens(SampleRange range) const override {
    int64_t scored = 0;
    for (const data::Sample& sample : std::span(samples_).subspan(range.first, range.count)) {
      scored += std::count_if(sample.labels.begin() + (model_->encoder_decoder ? 0 : 1),
                              sample.labels.end(), [](int32_t label) { return label != unscored; });
    }
    return scored;
  }
  Values microbatch(SampleRange range) const override {
    return data::pack_samples(range, data::decoder_tokens_of(*model_),
                              [&](int64_t place, std::vector<data::Sample>& sequences) {
                                sequences = {samples_.at(place)};
                              });
  }

 private:
  std::vector<int32_t> tokens_of(const std::string& name, std::span<const int64_t> ids) const {
    for (const int64_t id : ids) {
      if ((id >= 0 && id < model_->vocab_size) || (id == unscored && name == "labels")) continue;
      refuse(name, fmt::format("has token {}, but the model's vocabulary has {}", id,
                               model_->vocab_size));
    }
    return {ids.begin(), ids.end()};
  }

  const ModelSpec* model_;
  std::vector<data::Sample> samples_;
};

}  // namespace

std::shared_ptr<const Samples> bind_tokens(const ModelSpec& model, int64_t seq_len,
                                           const Batch& batch) {
  return std::make_shared<const TokenBatch>(model, seq_len, batch);
}

}  // namespace actorpp
