#pragma once

#include <array>
#include <optional>
#include <string>

#include "store/safetensors.hpp"

namespace actorpp {

/// A tensor of a model's folder, which may be quantized: in FP8 with a scale for each block, as
/// DeepSeek's are, or in MXFP4, as gpt-oss's experts are.
class StoredWeight {
 public:
  /// The rows and columns that share an FP8 scale.
  using Block = std::array<int64_t, 2>;

  /// Takes `name` and its scales out of `stored`; empty if it is not there. Throws InputError.
  static std::optional<StoredWeight> take(StoredTensors& stored, const std::string& name,
                                          Block block);

  const std::filesystem::path& file() const { return values_.file; }
  const std::vector<int64_t>& shape() const { return shape_; }
  /// As StoredTensor::read, dequantized.
  void read(int64_t first, const at::Tensor& into) const;

 private:
  enum class Format : uint8_t { Plain, Fp8, Mxfp4 };

  StoredWeight(Format format, StoredTensor values, StoredTensor scales = {}, Block block = {});
  void check(const std::string& name) const;
  at::Tensor fp8_rows(int64_t first, int64_t count) const;
  at::Tensor mxfp4_matrix(int64_t index) const;

  Format format_;
  StoredTensor values_;
  StoredTensor scales_;
  Block block_;
  std::vector<int64_t> shape_;
};

}  // namespace actorpp
