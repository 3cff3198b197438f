#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <functional>
#include <numeric>

#include "actorpp/error.hpp"
#include "store/checkpoint.hpp"
#include "store/manifest.hpp"
#include "store/safetensors.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;

void check_size(const fs::path& file, const FileDigest& expected) {
  const int64_t bytes = InputFile(file).size();
  if (bytes != expected.bytes) {
    throw InputError(
        fmt::format("{}: it has {} bytes, not {}", file.string(), bytes, expected.bytes));
  }
}

class CheckpointTensors final : public TensorSource {
 public:
  CheckpointTensors(fs::path folder, const Contents& contents)
      : folder_(std::move(folder)), shapes_(contents.shapes) {
    for (const auto& [file, digest] : contents.files) {
      check_size(folder_ / file, digest);
      if (!file.ends_with(".safetensors")) continue;
      for (auto& [key, tensor] : list_safetensors(folder_ / file)) add(key, std::move(tensor));
    }
    for (const auto& [key, slices] : slices_) check_whole(key, slices);
  }

  bool has(const ParameterSpec& parameter, std::string_view slot) const override {
    return slices_.contains(tensor_key(parameter.name, slot));
  }

  void read(const ParameterSpec& parameter, std::string_view slot, int64_t first,
            const at::Tensor& into) const override {
    const std::string key = tensor_key(parameter.name, slot);
    if (!slices_.contains(key)) refuse(fmt::format("it has no {}: it is of another model", key));
    if (const auto& shape = shapes_.at(parameter.name); shape != parameter.shape) {
      refuse(fmt::format("its {} has the shape {}, not {}: it is of another model", parameter.name,
                         shape, parameter.shape));
    }
    const at::Tensor flat = into.view({-1});
    for (const auto& [start, slice] : slices_.at(key)) {
      const int64_t begin = std::max(first, start);
      const int64_t end = std::min(first + flat.numel(), start + slice.elements);
      if (begin < end) slice.read(begin - start, flat.narrow(0, begin - first, end - begin));
    }
  }

 private:
  using Slices = std::multimap<int64_t, StoredTensor>;  // by first element

  [[noreturn]] void refuse(const std::string& problem) const {
    throw InputError(fmt::format("{}: {}", folder_.string(), problem));
  }

  void add(const std::string& key, StoredTensor tensor) {
    if (!tensor.is_floating()) refuse(fmt::format("its {} is of type {}", key, tensor.dtype));
    const size_t mark = key.rfind(slice_mark);
    int64_t first = 0;
    if (mark != std::string::npos) std::from_chars(&key[mark + 1], key.data() + key.size(), first);
    slices_[key.substr(0, mark)].emplace(first, std::move(tensor));
  }

  /// Slices may overlap, as copies of a shared weight do.
  void check_whole(const std::string& key, const Slices& slices) const {
    const auto shape =
        shapes_.find(shapes_.contains(key) ? key : key.substr(0, key.rfind(slot_mark)));
    if (shape == shapes_.end()) refuse(fmt::format("its manifest does not list {}", key));
    const int64_t elements =
        std::accumulate(shape->second.begin(), shape->second.end(), int64_t{1}, std::multiplies());
    int64_t covered = 0;
    for (const auto& [first, slice] : slices) {
      if (first < 0 || first > elements - slice.elements) {
        refuse(fmt::format("a slice of {} lies outside its {} elements", key, elements));
      }
      if (first <= covered) covered = std::max(covered, first + slice.elements);
    }
    if (covered < elements) refuse(fmt::format("{} has a gap at element {}", key, covered));
  }

  fs::path folder_;
  std::map<std::string, std::vector<int64_t>> shapes_;
  std::map<std::string, Slices> slices_;  // by `tensor_key`
};

}  // namespace

bool is_checkpoint(const fs::path& folder) { return fs::exists(folder / manifest_name); }

OpenCheckpoint open_checkpoint(const fs::path& folder) {
  const Manifest manifest = read_manifest(folder);
  return {.state = manifest.state,
          .tensors = std::make_shared<CheckpointTensors>(folder, manifest.contents)};
}

void verify_checkpoint(const fs::path& folder) {
  const Manifest manifest = read_manifest(folder);
  for (const auto& [name, expected] : manifest.contents.files) {
    const fs::path file = folder / name;
    check_size(file, expected);
    if (digest_file(file).checksum != expected.checksum) {
      throw InputError(fmt::format("{}: its checksum does not match", file.string()));
    }
  }
}

}  // namespace actorpp
