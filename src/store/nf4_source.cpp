#include "store/nf4_source.hpp"

#include <algorithm>

#include "ops/nf4.hpp"
#include "spec/precision.hpp"

namespace actorpp {
namespace {

/// Computes one slot of the quantized parameters from whole blocks of their weights.
class BlockwiseSource final : public TensorSource {
 public:
  /// It overwrites the blocks [count, nf4_block], and is given their maxima.
  using Transform = void (*)(const at::Tensor& blocks, const at::Tensor& maxima);

  BlockwiseSource(std::shared_ptr<const TensorSource> source, std::string_view slot,
                  Transform transform)
      : source_(std::move(source)), slot_(slot), transform_(transform) {}

  bool has(const ParameterSpec& parameter, std::string_view slot) const override {
    return source_->has(parameter, slot == slot_ ? weight_slot : slot);
  }

  void read(const ParameterSpec& parameter, std::string_view slot, int64_t first,
            const at::Tensor& into) const override {
    if (slot != slot_ || !parameter.quantized) return source_->read(parameter, slot, first, into);
    constexpr int64_t band_elements = 1 << 22;
    for (const at::Tensor& band : into.view({-1}).split(band_elements)) {
      const int64_t begin = first / nf4_block * nf4_block;
      const int64_t count = (first + band.numel() - begin + nf4_block - 1) / nf4_block;
      const at::Tensor blocks = into.new_zeros({count, nf4_block});
      const at::Tensor flat = blocks.view({-1});
      source_->read(parameter, weight_slot, begin,
                    flat.slice(0, 0, elements_of(parameter.whole_shape()) - begin));
      transform_(blocks, blocks.abs().amax(1));
      band.copy_(flat.narrow(0, first - begin, band.numel()));
      first += band.numel();
    }
  }

 private:
  std::shared_ptr<const TensorSource> source_;
  std::string_view slot_;
  Transform transform_;
};

}  // namespace

std::shared_ptr<const TensorSource> with_block_maxima(std::shared_ptr<const TensorSource> source) {
  return std::make_shared<BlockwiseSource>(std::move(source), block_maximum_slot,
                                           [](const at::Tensor& blocks, const at::Tensor& maxima) {
                                             blocks.copy_(maxima.unsqueeze(1));
                                           });
}

std::shared_ptr<const TensorSource> rounded_to_nf4(std::shared_ptr<const TensorSource> source) {
  return std::make_shared<BlockwiseSource>(
      std::move(source), weight_slot, [](const at::Tensor& blocks, const at::Tensor& maxima) {
        const at::Tensor codes = ops::quantize_nf4(blocks.view({-1}), maxima, nf4_block);
        ops::dequantize_nf4(blocks, {codes, maxima, nf4_block});
      });
}

}  // namespace actorpp
