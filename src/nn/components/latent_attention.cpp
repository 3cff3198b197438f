#include <ATen/ops/cat.h>

#include "nn/components/attention_core.hpp"
#include "nn/components/norm.hpp"
#include "nn/functions.hpp"
#include "nn/model_layer.hpp"
#include "nn/parallel/split_linear.hpp"

namespace actorpp::nn {
namespace {

/// The core's heads have their rotated part first, in halves, and end in zeros if they are narrow.
/// Queries and keys share that order, so it changes no score.
class LatentAttention final : public Branch {
 public:
  LatentAttention(const LayerWeights& weights, const LatentAttentionSpec& spec)
      : spec_(spec),
        down_(weights, spec.down),
        key_norm_(weights, spec.key_norm),
        queries_(weights, spec.queries),
        keys_values_(weights, spec.keys_values),
        output_(weights, spec.output) {
    const Range heads =
        split_range(spec.heads, weights.spec().tensor_index, weights.spec().tensor_size);
    core_ = {heads, heads.count, spec.head_width(), /*causal=*/true, spec.scale, spec.dropout};
    core_.rotary.emplace(spec.rotary);
    if (spec.query_norm) query_norm_.emplace(weights, *spec.query_norm);
  }

  Variable forward(Pass& pass, const TensorRows& rows, const Variable& x,
                   const Variable& residual) const override {
    const Variable all = enter_tensor_parallel(pass, rows, x);
    std::vector<int64_t> widths = {spec_.key_norm.width, spec_.rotary.width};
    if (query_norm_) widths.insert(widths.begin(), spec_.query_norm->width);
    const std::vector<Variable> latents = split_columns(pass, down_(pass, all), widths);
    const Variable queries = query_heads(
        pass, queries_(pass, query_norm_ ? (*query_norm_)(pass, latents.front()) : all));
    const Variable latent = key_norm_(pass, latents[latents.size() - 2]);
    Variable attended =
        pass.cache() != nullptr
            ? decode(pass, queries, at::cat({latent.value, latents.back().value}, 1))
            : core_.to_itself(pass,
                              join(pass, {queries, key_heads(pass, latent, latents.back())}, 1));
    attended = without_padding(pass, attended);
    attended.first_column = core_.heads.first * spec_.value_width;
    return row_parallel(pass, rows, output_, attended, residual);
  }

 private:
  at::Tensor by_head(const at::Tensor& x) const { return x.unflatten(1, {core_.heads.count, -1}); }
  at::Tensor padded_heads(const at::Tensor& like, int64_t groups) const {
    const std::vector<int64_t> sizes = {like.size(0), groups * core_.heads.count, core_.width};
    const bool padded = spec_.value_width != spec_.unrotated_width + spec_.rotary.width;
    return padded ? like.new_zeros(sizes) : like.new_empty(sizes);
  }
  /// Views of a rotated part as [..., 2, width / 2]: within the core's heads, and as it is
  /// projected.
  at::Tensor halves(const at::Tensor& heads) const {
    return heads.narrow(2, 0, spec_.rotary.width).unflatten(2, {2, -1});
  }
  at::Tensor projected_halves(const at::Tensor& x) const {
    return spec_.interleaved ? x.unflatten(2, {-1, 2}).mT() : x.unflatten(2, {2, -1});
  }
  at::Tensor unrotated(const at::Tensor& heads) const {
    return heads.narrow(2, spec_.rotary.width, spec_.unrotated_width);
  }

  Variable query_heads(Pass& pass, const Variable& projected) const {
    const int64_t plain = spec_.unrotated_width;
    const at::Tensor given = by_head(projected.value);
    const at::Tensor heads = padded_heads(given, 1);
    halves(heads).copy_(projected_halves(given.slice(2, plain)));
    unrotated(heads).copy_(given.narrow(2, 0, plain));
    return record_function(
        pass, projected, heads.flatten(1),
        [this, plain, sizes = given.sizes().vec()](const at::Tensor& gradient) {
          const at::Tensor of_given = gradient.new_empty(sizes);
          projected_halves(of_given.slice(2, plain)).copy_(halves(by_head(gradient)));
          of_given.narrow(2, 0, plain).copy_(unrotated(by_head(gradient)));
          return of_given.flatten(1);
        });
  }

  /// The keys' heads, then the values'.
  Variable key_heads(Pass& pass, const Variable& latent, const Variable& rotated) const {
    const Variable projected = keys_values_(pass, latent);
    const int64_t plain = spec_.unrotated_width;
    const at::Tensor given = by_head(projected.value);
    const at::Tensor both = padded_heads(given, 2);
    const std::vector<at::Tensor> heads = both.chunk(2, 1);
    halves(heads[0]).copy_(projected_halves(rotated.value.unsqueeze(1)));
    unrotated(heads[0]).copy_(given.narrow(2, 0, plain));
    heads[1].narrow(2, 0, spec_.value_width).copy_(given.slice(2, plain));
    Variable result = projected.with(both.flatten(1));
    if (!projected.requires_grad()) return result;
    pass.tape().record(result, [this, slot = projected.slot, rotated_slot = rotated.slot](
                                   Tape& tape, const at::Tensor& gradient) {
      const std::vector<at::Tensor> of = gradient.unflatten(1, {-1, core_.width}).chunk(2, 1);
      tape.accumulate(
          slot, at::cat({unrotated(of[0]), of[1].narrow(2, 0, spec_.value_width)}, 2).flatten(1));
      const at::Tensor of_rotated = gradient.new_empty({gradient.size(0), 1, spec_.rotary.width});
      projected_halves(of_rotated).copy_(halves(of[0]).sum(1, /*keepdim=*/true));
      tape.accumulate(rotated_slot, of_rotated.flatten(1));
    });
    return result;
  }

  Variable without_padding(Pass& pass, const Variable& attended) const {
    const int64_t width = spec_.value_width;
    if (width == core_.width) return attended;
    return record_function(pass, attended,
                           by_head(attended.value).narrow(2, 0, width).contiguous().flatten(1),
                           [this, width](const at::Tensor& gradient) {
                             const at::Tensor padded = padded_heads(gradient, 1);
                             padded.narrow(2, 0, width).copy_(by_head(gradient));
                             return padded.flatten(1);
                           });
  }

  /// The cache holds only the latents, from which each call makes the keys and values again.
  Variable decode(Pass& pass, const Variable& queries, const at::Tensor& latents) const {
    DecodeCache& cache = *pass.cache();
    cache.tensors.resize(1);
    const at::Tensor all = append_to_cache(cache.tensors.front(), cache.position, latents);
    const Rows held = pass.keep({{.count = all.size(0)}});
    const int64_t rank = spec_.key_norm.width;
    const Variable keys_values =
        key_heads(pass, {all.narrow(1, 0, rank), held}, {all.slice(1, rank)});
    core_.rotate(pass, queries, core_.heads.count);
    core_.rotate(pass, keys_values, core_.heads.count);
    return core_.attend(pass, queries, keys_values);
  }

  LatentAttentionSpec spec_;
  AttentionCore core_;
  Linear down_;
  std::optional<Norm> query_norm_;
  Norm key_norm_;
  Linear queries_;
  Linear keys_values_;
  Linear output_;
};

}  // namespace

std::unique_ptr<Branch> instantiate(const LayerWeights& weights, const LatentAttentionSpec& spec) {
  return std::make_unique<LatentAttention>(weights, spec);
}

}  // namespace actorpp::nn
