#include "store/stored_weight.hpp"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <fmt/ranges.h>

#include "spec/model_spec.hpp"
#include "store/shards.hpp"

namespace actorpp {
namespace {

constexpr int64_t mxfp4_block_bytes = 16;  // 32 numbers share an exponent
constexpr int exponent_bias = 127;

at::Tensor read_run(const StoredTensor& tensor, int64_t first, int64_t count) {
  at::Tensor values = at::empty({count}, at::kFloat);
  tensor.read(first, values);
  return values;
}

std::optional<StoredTensor> take_tensor(StoredTensors& stored, const std::string& name) {
  auto node = stored.extract(name);
  return node ? std::optional(std::move(node.mapped())) : std::nullopt;
}

}  // namespace

std::optional<StoredWeight> StoredWeight::take(StoredTensors& stored, const std::string& name,
                                               Block block) {
  Format format = Format::Plain;
  std::string scales_name = name + "_scale_inv";
  std::optional<StoredTensor> values = take_tensor(stored, name);
  if (values && values->dtype == "F8_E4M3") format = Format::Fp8;
  if (!values) {
    values = take_tensor(stored, name + "_blocks");
    format = Format::Mxfp4;
    scales_name = name + "_scales";
  }
  if (!values) return std::nullopt;
  const std::optional<StoredTensor> scales = take_tensor(stored, scales_name);
  if (format != Format::Plain && !scales) {
    refuse_path(values->file,
                "{} is quantized, and the weights lack {}. Download or copy them again", name,
                scales_name);
  }
  StoredWeight weight(format, std::move(*values), scales.value_or(StoredTensor()), block);
  weight.check(name);
  return weight;
}

StoredWeight::StoredWeight(Format format, StoredTensor values, StoredTensor scales, Block block)
    : format_(format),
      values_(std::move(values)),
      scales_(std::move(scales)),
      block_(block),
      shape_(values_.shape) {
  // Its blocks run along the inputs, which the model has first.
  if (format == Format::Mxfp4 && shape_.size() == 4) {
    shape_ = {shape_[0], shape_[2] * 2 * mxfp4_block_bytes, shape_[1]};
  }
}

void StoredWeight::check(const std::string& name) const {
  std::vector<int64_t> needed = values_.shape;
  bool fits = false;
  if (format_ == Format::Plain) {
    if (values_.is_floating()) return;
    refuse_path(file(), "{} is stored as {}. Use the unquantized model: F32, BF16 or F16", name,
                values_.dtype);
  } else if (format_ == Format::Fp8 && needed.size() >= 2) {
    for (size_t side = 0; side < 2; ++side) {
      int64_t& size = needed[needed.size() - 2 + side];
      size = (size + block_[side] - 1) / block_[side];
    }
    fits = scales_.is_floating() && (scales_.shape == needed || scales_.elements == 1);
  } else if (format_ == Format::Mxfp4 && needed.size() == 4) {
    needed.pop_back();
    fits = values_.dtype == "U8" && values_.shape.back() == mxfp4_block_bytes &&
           scales_.dtype == "U8" && scales_.shape == needed;
  }
  if (fits) return;
  refuse_path(
      file(),
      "{} is {} {} with scales {} {}, where its format has scales of shape {}. Make "
      "config.json's quantization_config describe these weights, or use the unquantized model",
      name, values_.dtype, values_.shape, scales_.dtype, scales_.shape, needed);
}

void StoredWeight::read(int64_t first, const at::Tensor& into) const {
  if (format_ == Format::Plain) return values_.read(first, into);
  const int64_t width = shape_.back();
  const int64_t height = shape_[shape_.size() - 2];
  for (int64_t done = 0; done < into.numel();) {
    // The rows that share their scales, or a whole matrix that is to be transposed.
    const int64_t matrix = (first + done) / width / height;
    const int64_t tall = format_ == Format::Fp8 ? block_[0] : height;
    const int64_t top = (first + done) / width % height / tall * tall;
    const int64_t row = matrix * height + top;
    const at::Tensor band =
        format_ == Format::Fp8 ? fp8_rows(row, std::min(tall, height - top)) : mxfp4_matrix(matrix);
    const Range wanted = overlap({row * width, band.numel()}, {first, into.numel()});
    into.narrow(0, done, wanted.count)
        .copy_(band.reshape({-1}).narrow(0, wanted.first - row * width, wanted.count));
    done += wanted.count;
  }
}

at::Tensor StoredWeight::fp8_rows(int64_t first, int64_t count) const {
  const int64_t width = shape_.back();
  const at::Tensor values = read_run(values_, first * width, count * width).view({count, width});
  if (scales_.elements == 1) return values.mul_(read_run(scales_, 0, 1));
  const int64_t height = shape_[shape_.size() - 2];
  const int64_t across = scales_.shape.back();
  const int64_t row =
      first / height * scales_.shape[shape_.size() - 2] + first % height / block_[0];
  const at::Tensor block_of_column = at::arange(width, at::kLong).floor_divide(block_[1]);
  return values.mul_(read_run(scales_, row * across, across).index_select(0, block_of_column));
}

// A byte holds two numbers, the first in its low half: a sign, and one of eight magnitudes.
at::Tensor StoredWeight::mxfp4_matrix(int64_t index) const {
  const at::Tensor numbers = at::tensor(
      {0.F, .5F, 1.F, 1.5F, 2.F, 3.F, 4.F, 6.F, -0.F, -.5F, -1.F, -1.5F, -2.F, -3.F, -4.F, -6.F});
  const int64_t blocks = scales_.elements / shape_[0];
  const int64_t bytes = blocks * mxfp4_block_bytes;
  const at::Tensor pairs = read_run(values_, index * bytes, bytes).to(at::kInt);
  const at::Tensor codes = at::stack({pairs.bitwise_and(15), pairs.bitwise_right_shift(4)}, 1);
  const at::Tensor scales = read_run(scales_, index * blocks, blocks).sub_(exponent_bias).exp2_();
  return numbers.index_select(0, codes.flatten())
      .view({blocks, -1})
      .mul_(scales.unsqueeze(1))
      .view({shape_[2], shape_[1]})
      .t();
}

}  // namespace actorpp
