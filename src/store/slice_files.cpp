#include "store/slice_files.hpp"

#include <ATen/ops/empty.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <set>

#include "store/safetensors.hpp"
#include "store/shards.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;

constexpr char slot_separator = '/';
constexpr char slice_separator = '@';
constexpr int64_t band_elements = 1 << 20;

std::string tensor_key(const std::string& parameter, std::string_view slot) {
  return slot == weight_slot ? parameter : fmt::format("{}{}{}", parameter, slot_separator, slot);
}

int64_t width_of(const std::vector<int64_t>& shape) { return shape.size() >= 2 ? shape.back() : 1; }

struct StoredPatch {
  int64_t first = 0;
  bool is_rectangle = false;
  StoredTensor tensor;

  std::vector<Rectangle> rectangles(int64_t width) const {
    if (!is_rectangle) return rectangles_of({first, tensor.elements}, width);
    return {{{first / width, tensor.shape[0]}, {first % width, tensor.shape[1]}}};
  }

  /// Copies its overlap with elements [start, start + into.numel()) to `into`.
  void read(int64_t start, const at::Tensor& into, int64_t width) const {
    if (!is_rectangle) {
      const Range both = overlap({first, tensor.elements}, {start, into.numel()});
      if (both.count == 0) return;
      return tensor.read(both.first - first, into.narrow(0, both.first - start, both.count));
    }
    const Rectangle stored = rectangles(width).front();
    const int64_t band_rows = std::max<int64_t>(1, band_elements / stored.columns.count);
    for (const Rectangle& wanted : rectangles_of({start, into.numel()}, width)) {
      const Range rows = overlap(stored.rows, wanted.rows);
      const Range columns = overlap(stored.columns, wanted.columns);
      for (int64_t done = 0; done < rows.count && columns.count > 0; done += band_rows) {
        const int64_t row = rows.first + done;
        const at::Tensor band =
            at::empty({std::min(band_rows, rows.count - done), stored.columns.count}, at::kFloat);
        tensor.read((row - stored.rows.first) * stored.columns.count, band.view({-1}));
        into.as_strided({band.size(0), columns.count}, {width, 1},
                        into.storage_offset() + row * width + columns.first - start)
            .copy_(band.narrow(1, columns.first - stored.columns.first, columns.count));
      }
    }
  }
};

/// The first element that no rectangle covers, or `elements` if all are. Rectangles may overlap.
int64_t first_gap(std::vector<Rectangle> rectangles, int64_t elements, int64_t width) {
  std::ranges::sort(rectangles, {}, [](const Rectangle& one) { return one.rows.first; });
  // A gap can start only in column 0 or just past a rectangle, so only those are checked.
  std::set<int64_t> columns = {0};
  for (const Rectangle& one : rectangles) {
    columns.insert((one.columns.first + one.columns.count) % width);
  }
  int64_t gap = elements;
  for (const int64_t column : columns) {
    int64_t covered = 0;
    for (const auto& [rows, its_columns] : rectangles) {
      if (rows.first <= covered && overlap(its_columns, {column, 1}).count > 0) {
        covered = std::max(covered, rows.first + rows.count);
      }
    }
    gap = std::min(gap, covered * width + column);
  }
  return gap;
}

class SlicedTensors final : public TensorSource {
 public:
  SlicedTensors(fs::path folder, const std::vector<fs::path>& files, Shapes shapes)
      : folder_(std::move(folder)), shapes_(std::move(shapes)) {
    for (const fs::path& file : files) {
      for (auto& [key, tensor] : list_safetensors(file)) add(key, std::move(tensor));
    }
    for (const auto& [key, patches] : patches_) check_whole(key, patches);
  }

  bool has(const ParameterSpec& parameter, std::string_view slot) const override {
    return patches_.contains(tensor_key(parameter.name, slot));
  }

  void read(const ParameterSpec& parameter, std::string_view slot, int64_t first,
            const at::Tensor& into) const override {
    const std::string key = tensor_key(parameter.name, slot);
    if (!patches_.contains(key)) refuse_path(folder_, "it has no {}: it is of another model", key);
    const std::vector<int64_t>& shape = shapes_.at(parameter.name);
    if (shape != parameter.whole_shape()) {
      refuse_path(folder_, "its {} has the shape {}, not {}: it is of another model",
                  parameter.name, shape, parameter.whole_shape());
    }
    TORCH_CHECK(first + into.numel() <= elements_of(shape), key, " is too short");
    for (const StoredPatch& patch : patches_.at(key)) {
      patch.read(first, into.view({-1}), width_of(shape));
    }
  }

 private:
  void add(const std::string& key, StoredTensor tensor) {
    if (!tensor.is_floating()) refuse_path(folder_, "its {} is of type {}", key, tensor.dtype);
    const size_t at = key.rfind(slice_separator);
    StoredPatch patch{.tensor = std::move(tensor)};
    if (at != std::string::npos) {
      std::from_chars(&key[at + 1], key.data() + key.size(), patch.first);
      patch.is_rectangle = patch.tensor.shape.size() == 2 && patch.tensor.elements > 0;
    }
    patches_[key.substr(0, at)].push_back(std::move(patch));
  }

  void check_whole(const std::string& key, const std::vector<StoredPatch>& patches) const {
    const auto shape =
        shapes_.find(shapes_.contains(key) ? key : key.substr(0, key.rfind(slot_separator)));
    if (shape == shapes_.end()) refuse_path(folder_, "its manifest does not list {}", key);
    const int64_t elements = elements_of(shape->second);
    const int64_t width = std::max<int64_t>(1, width_of(shape->second));
    std::vector<Rectangle> rectangles;
    for (const StoredPatch& patch : patches) {
      for (const Rectangle& one : patch.rectangles(width)) {
        if (patch.first < 0 || one.columns.first + one.columns.count > width ||
            one.rows.count > elements / width - one.rows.first) {
          refuse_path(folder_, "a slice of {} lies outside its {} elements", key, elements);
        }
        rectangles.push_back(one);
      }
    }
    if (const int64_t gap = first_gap(std::move(rectangles), elements, width); gap < elements) {
      refuse_path(folder_, "{} has a gap at element {}", key, gap);
    }
  }

  fs::path folder_;
  Shapes shapes_;
  std::map<std::string, std::vector<StoredPatch>> patches_;  // by `tensor_key`
};

}  // namespace

FileDigest write_slices(const fs::path& file, const std::vector<TensorSlice>& slices) {
  std::vector<TensorHeading> headings;
  std::vector<at::Tensor> contents;
  for (const TensorSlice& slice : slices) {
    const std::string key = tensor_key(slice.parameter->name, slice.slot);
    const std::vector<int64_t>& shape = slice.parameter->whole_shape();
    for (const auto& [first, values] : patches_of(slice)) {
      headings.push_back(values.numel() == elements_of(shape)
                             ? TensorHeading{key, shape}
                             : TensorHeading{fmt::format("{}{}{}", key, slice_separator, first),
                                             values.sizes().vec()});
      contents.push_back(values);
    }
  }
  SafetensorsWriter writer(file, headings);
  for (const at::Tensor& values : contents) writer.append(values);
  return writer.finish();
}

std::shared_ptr<const TensorSource> open_slices(const fs::path& folder,
                                                const std::vector<fs::path>& files, Shapes shapes) {
  return std::make_shared<SlicedTensors>(folder, files, std::move(shapes));
}

}  // namespace actorpp
