#include "zero/frozen_loading.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "ops/nf4.hpp"
#include "spec/precision.hpp"
#include "store/nf4_source.hpp"
#include "store/shards.hpp"

namespace actorpp {

std::vector<TensorSlice> slices_of(const BucketSpec& bucket, std::string_view slot, Range elements,
                                   const at::Tensor& values) {
  std::vector<TensorSlice> slices;
  for (const ParameterSpec& tensor : bucket.tensors()) {
    const auto [first, count] = overlap(elements, {tensor.offset, tensor.elements()});
    if (count == 0) continue;
    slices.push_back(
        {&tensor, slot, first - tensor.offset, values.narrow(0, first - elements.first, count)});
  }
  return slices;
}

void load_frozen(const BucketSpec& bucket, std::span<const Segment> segments, at::Device device,
                 const FillSlice& fill) {
  const auto is_wanted = [&](Range stored) {
    return std::ranges::any_of(segments, [&](const Segment& segment) {
      return segment.own && overlap(segment.range, stored).count > 0;
    });
  };
  const auto read = [&](std::string_view slot, Range elements) {
    at::Tensor values = at::empty({elements.count}, at::TensorOptions(at::kFloat).device(device));
    std::ranges::for_each(slices_of(bucket, slot, elements, values), fill);
    return values;
  };
  const auto store = [&](Range stored, const at::Tensor& values) {
    for (const Segment& segment : segments) {
      const Range both = overlap(segment.range, stored);
      if (!segment.own || both.count == 0) continue;
      segment.part(segment.readable, both)
          .copy_(values.narrow(0, both.first - stored.first, both.count));
    }
  };

  const int64_t band_elements = device.is_cpu() ? 1 << 20 : 1 << 23;
  const int64_t group = bucket.nf4_group;
  for (int64_t first = 0; first < bucket.elements; first += band_elements) {
    const Range band{first, std::min(band_elements, bucket.elements - first)};
    if (group == 0) {
      if (is_wanted(band)) store(band, read(weight_slot, band));
      continue;
    }
    constexpr int64_t codes_a_word = 8;
    const Range scales{first / group, band.count / group};
    const Range words{bucket.elements / group + first / codes_a_word,
                      (band.count + codes_a_word - 1) / codes_a_word};
    if (!is_wanted(scales) && !is_wanted(words)) continue;
    const at::Tensor values = read(weight_slot, band);
    const at::Tensor maxima = (group == nf4_block ? values.abs() : read(block_maximum_slot, band))
                                  .view({-1, group})
                                  .amax(1);
    const at::Tensor codes = ops::quantize_nf4(values, maxima, group);
    const at::Tensor padded = values.new_zeros({words.count});
    padded.view(at::kByte).narrow(0, 0, codes.numel()).copy_(codes);
    store(scales, maxima);
    store(words, padded);
  }
}

}  // namespace actorpp
