#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>

namespace actorpp {

/// Tensors by name, each with the samples along its first dimension. One with no dimensions is a
/// scalar, which every microbatch gets.
using Batch = std::map<std::string, at::Tensor>;

/// Numbered samples. The runtime decides their order, and which worker reads which.
class DataSource {
 public:
  /// From sample numbers, as an int64 vector, to those samples. Several threads call it at once,
  /// and a number must give the same sample on every rank.
  using Read = std::function<Batch(const at::Tensor& indices)>;

  DataSource() = default;
  /// All the samples, in memory. Throws InputError if the tensors' first dimensions differ.
  explicit DataSource(Batch samples);
  /// A run resumes only with the same `size` and `version`.
  DataSource(int64_t size, Read read, std::string version = {});

  int64_t size() const { return size_; }
  const std::string& version() const { return version_; }
  Batch read(const at::Tensor& indices) const { return read_(indices); }

 private:
  int64_t size_ = 0;
  Read read_;
  std::string version_;
};

/// Either may be empty.
struct Data {
  DataSource train;
  DataSource eval;
};

}  // namespace actorpp
