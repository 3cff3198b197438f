#pragma once

#include <ATen/ceil_div.h>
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

/// Selects some of `all` rows, and puts results back with `fill` for the others.
class RowSelection {
 public:
  RowSelection() = default;
  RowSelection(const std::vector<int64_t>& rows, int64_t all, at::Device device) : all_(all) {
    if (std::ssize(rows) < all) rows_ = upload_numbers(rows, device);
  }

  at::Tensor select(const at::Tensor& x) const {
    return rows_.defined() ? x.index_select(0, rows_) : x;
  }
  at::Tensor restore(const at::Tensor& x, double fill = 0) const {
    if (!rows_.defined()) return x;
    std::vector<int64_t> sizes = x.sizes().vec();
    sizes.front() = all_;
    return x.new_full(sizes, fill).index_copy_(0, rows_, x);
  }

 private:
  int64_t all_ = 0;
  at::Tensor rows_;  // undefined for all of them
};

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
    rows_ = {places, sequences_ * length, device};
  }

  at::Tensor pad(const at::Tensor& packed, double fill = 0) const {
    return rows_.restore(packed, fill).unflatten(0, {sequences_, length_});
  }
  at::Tensor unpad(const at::Tensor& padded) const { return rows_.select(padded.flatten(0, 1)); }

 private:
  int64_t sequences_;
  int64_t length_;
  RowSelection rows_;  // the packed rows within the flattened batch
};

}  // namespace actorpp::ops::cuda
