#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "store/files.hpp"
#include "store/safetensors.hpp"
#include "store/slice_index.hpp"
#include "store/tensor_source.hpp"

// Tensors that many workers write a slice each of, in the keys of docs/checkpoints.md.
namespace actorpp {

inline constexpr int rectangles_version = 2;  // the first format with slices that are not flat

using Shapes = std::map<std::string, std::vector<int64_t>>;  // of whole parameters, by name

/// A flat run of a tensor, or with two sizes a rectangle of it.
struct SliceEntry {
  std::string key;
  int64_t first = 0;
  std::vector<int64_t> sizes;
};

/// What a writer reports of its part.
struct Receipt {
  PartLocation location;
  FileDigest digest;
  Shapes shapes;
  std::vector<SliceEntry> slices;
  int version = 1;  // of the checkpoint format: the oldest that can describe it
};

/// For messages. An empty text stands for a part that was not written.
std::string receipt_text(const Receipt& receipt);
std::vector<Receipt> parse_receipts(const std::vector<std::string>& texts);

/// Writes slices to one file, a few megabytes at a time. Throws RunError.
class SliceWriter {
 public:
  SliceWriter(const std::filesystem::path& file, int part, const std::vector<TensorSlice>& slices,
              OutputFile::Medium medium = OutputFile::Medium::Disk);

  /// False once nothing is left.
  bool write_some();
  /// Writes what is left.
  Receipt finish();

 private:
  std::vector<TensorHeading> lay_out(const std::vector<TensorSlice>& slices);

  Receipt receipt_;
  std::deque<at::Tensor> pieces_;
  SafetensorsWriter file_;
};

/// The index of those parts. Throws InputError, for `folder`, unless they cover every tensor that
/// they are of.
std::string index_slices(const std::filesystem::path& folder, const std::vector<Receipt>& parts);

/// Opens a part only when it is read from, where `locate` says.
std::shared_ptr<const TensorSource> open_indexed_slices(
    const std::filesystem::path& index, Shapes shapes,
    std::function<std::filesystem::path(PartLocation)> locate);

/// For parts without an index. Reads all headers, and throws InputError unless the slices cover
/// every tensor that they are of.
std::shared_ptr<const TensorSource> open_slices(const std::filesystem::path& folder,
                                                const std::vector<std::filesystem::path>& files,
                                                Shapes shapes);

}  // namespace actorpp
