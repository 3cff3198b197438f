#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "store/files.hpp"

namespace actorpp {

inline constexpr int64_t float_bytes = sizeof(float);

/// Where a tensor lies in a safetensors file.
struct StoredTensor {
  std::filesystem::path file;
  std::string dtype;  // the format's name for it: "F32", "BF16"
  std::vector<int64_t> shape;
  int64_t elements = 0;
  int64_t first_byte = 0;

  /// Whether it holds weights as they are. `read` also converts quantized ones' F8_E4M3 and U8.
  bool is_floating() const;
  /// Of a tensor that can be read.
  at::ScalarType type() const;
  /// Elements [first, first + into.numel()), into a flat fp32 tensor on any device.
  void read(int64_t first, const at::Tensor& into) const;
};

using StoredTensors = std::map<std::string, StoredTensor>;

/// Reads the header, and checks that the file holds all that it lists. Throws InputError.
StoredTensors list_safetensors(const std::filesystem::path& file);

struct TensorHeading {
  std::string name;
  std::vector<int64_t> shape;
  at::ScalarType type = at::kFloat;  // or bf16 or fp16
};

/// Streams tensors to a file. Throws RunError.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::filesystem::path& file, const std::vector<TensorHeading>& headings,
                    OutputFile::Medium medium = OutputFile::Medium::Disk);

  /// The next elements, in the headings' order, from any device.
  void append(const at::Tensor& values);
  void append(const StoredTensor& stored);
  FileDigest finish();

 private:
  OutputFile file_;
  std::vector<TensorHeading> headings_;
  size_t heading_ = 0;   // the one that is being written
  int64_t written_ = 0;  // of its elements
  int64_t elements_left_ = 0;
};

}  // namespace actorpp
