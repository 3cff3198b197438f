#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/tensor.h>

#include <cstdint>
#include <span>
#include <vector>

#include "device/device.hpp"

namespace actorpp::ops::cuda {

template <class Number>
at::Tensor upload_numbers(const std::vector<Number>& numbers, at::Device device) {
  return upload(at::tensor(numbers, c10::CppTypeToScalarType<Number>::value), device);
}

inline int64_t round_up(int64_t count, int64_t multiple) {
  return (count + multiple - 1) / multiple * multiple;
}

/// Converts between packed sequences [rows, ...] and a padded batch [sequences, length, ...].
/// Where no sequence needs padding, both are views.
class PaddedRows {
 public:
  PaddedRows(std::span<const int64_t> lengths, int64_t length, at::Device device)
      : sequences_(std::ssize(lengths)), length_(length) {
    std::vector<int64_t> places;
    for (int64_t index = 0; index < sequences_; ++index) {
      for (int64_t row = 0; row < lengths[index]; ++row) places.push_back(index * length + row);
    }
    if (std::ssize(places) < sequences_ * length) places_ = upload_numbers(places, device);
  }

  at::Tensor pad(const at::Tensor& packed, double fill = 0) const {
    if (!places_.defined()) return packed.unflatten(0, {sequences_, length_});
    std::vector<int64_t> sizes = packed.sizes().vec();
    sizes.front() = sequences_ * length_;
    return packed.new_full(sizes, fill)
        .index_copy_(0, places_, packed)
        .unflatten(0, {sequences_, length_});
  }
  at::Tensor unpad(const at::Tensor& padded) const {
    const at::Tensor rows = padded.flatten(0, 1);
    return places_.defined() ? rows.index_select(0, places_) : rows;
  }

 private:
  int64_t sequences_;
  int64_t length_;
  at::Tensor places_;  // of each packed row in the flattened batch
};

}  // namespace actorpp::ops::cuda
