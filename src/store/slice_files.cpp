#include "store/slice_files.hpp"

#include <ATen/ops/empty.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <mutex>
#include <set>

#include "store/manifest.hpp"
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

using Patches = std::map<std::string, std::vector<StoredPatch>>;  // by `tensor_key`

void add_patches(Patches& patches, const fs::path& file) {
  for (auto& [key, tensor] : list_safetensors(file)) {
    if (!tensor.is_floating()) {
      refuse_path(file.parent_path(), "its {} is of type {}", key, tensor.dtype);
    }
    const size_t at = key.rfind(slice_separator);
    StoredPatch patch{.tensor = std::move(tensor)};
    if (at != std::string::npos) {
      std::from_chars(&key[at + 1], key.data() + key.size(), patch.first);
      patch.is_rectangle = patch.tensor.shape.size() == 2 && patch.tensor.elements > 0;
    }
    patches[key.substr(0, at)].push_back(std::move(patch));
  }
}

const std::vector<int64_t>& shape_of_key(const fs::path& folder, const Shapes& shapes,
                                         const std::string& key) {
  const auto shape =
      shapes.find(shapes.contains(key) ? key : key.substr(0, key.rfind(slot_separator)));
  if (shape == shapes.end()) refuse_path(folder, "its manifest does not list {}", key);
  return shape->second;
}

void check_whole(const fs::path& folder, const Shapes& shapes, const Patches& all) {
  for (const auto& [key, patches] : all) {
    const std::vector<int64_t>& shape = shape_of_key(folder, shapes, key);
    const int64_t elements = elements_of(shape);
    const int64_t width = std::max<int64_t>(1, width_of(shape));
    std::vector<Rectangle> rectangles;
    for (const StoredPatch& patch : patches) {
      for (const Rectangle& one : patch.rectangles(width)) {
        if (patch.first < 0 || one.columns.first + one.columns.count > width ||
            one.rows.count > elements / width - one.rows.first) {
          refuse_path(folder, "a slice of {} lies outside its {} elements", key, elements);
        }
        rectangles.push_back(one);
      }
    }
    if (const int64_t gap = first_gap(std::move(rectangles), elements, width); gap < elements) {
      refuse_path(folder, "{} has a gap at element {}", key, gap);
    }
  }
}

class SlicedTensors : public TensorSource {
 public:
  SlicedTensors(fs::path folder, Shapes shapes)
      : folder_(std::move(folder)), shapes_(std::move(shapes)) {}

  void read(const ParameterSpec& parameter, std::string_view slot, int64_t first,
            const at::Tensor& into) const override {
    const std::string key = tensor_key(parameter.name, slot);
    if (!has(parameter, slot)) refuse_path(folder_, "it has no {}: it is of another model", key);
    const std::vector<int64_t>& shape = shapes_.at(parameter.name);
    if (shape != parameter.whole_shape()) {
      refuse_path(folder_, "its {} has the shape {}, not {}: it is of another model",
                  parameter.name, shape, parameter.whole_shape());
    }
    TORCH_CHECK(first + into.numel() <= elements_of(shape), key, " is too short");
    for (const Patches* part : parts_with(key, {first, into.numel()})) {
      if (!part->contains(key)) refuse_path(folder_, "a part lacks its slice of {}", key);
      for (const StoredPatch& patch : part->at(key)) {
        patch.read(first, into.view({-1}), width_of(shape));
      }
    }
  }

 private:
  virtual std::vector<const Patches*> parts_with(const std::string& key, Range elements) const = 0;

  fs::path folder_;
  Shapes shapes_;
};

class ListedSlices final : public SlicedTensors {
 public:
  ListedSlices(fs::path folder, Shapes shapes, Patches patches)
      : SlicedTensors(std::move(folder), std::move(shapes)), patches_(std::move(patches)) {}

  bool has(const ParameterSpec& parameter, std::string_view slot) const override {
    return patches_.contains(tensor_key(parameter.name, slot));
  }

 private:
  std::vector<const Patches*> parts_with(const std::string& /*key*/,
                                         Range /*elements*/) const override {
    return {&patches_};
  }

  Patches patches_;
};

class IndexedSlices final : public SlicedTensors {
 public:
  IndexedSlices(const fs::path& index, Shapes shapes, std::function<fs::path(PartLocation)> locate)
      : SlicedTensors(index.parent_path(), std::move(shapes)),
        index_(index),
        locate_(std::move(locate)) {}

  bool has(const ParameterSpec& parameter, std::string_view slot) const override {
    return index_.has(tensor_key(parameter.name, slot));
  }

 private:
  std::vector<const Patches*> parts_with(const std::string& key, Range elements) const override {
    std::vector<const Patches*> parts;
    for (const PartLocation location : index_.find(key, elements)) {
      const std::scoped_lock lock(mutex_);
      if (!opened_.contains(location)) {
        Patches patches;
        add_patches(patches, locate_(location));
        opened_[location] = std::move(patches);
      }
      parts.push_back(&opened_.at(location));
    }
    return parts;
  }

  SliceIndex index_;
  std::function<fs::path(PartLocation)> locate_;
  mutable std::mutex mutex_;
  mutable std::map<PartLocation, Patches> opened_;
};

}  // namespace

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SliceEntry, key, first, sizes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PartLocation, part, rank)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Receipt, location, digest, shapes, slices, version)

std::string receipt_text(const Receipt& receipt) { return nlohmann::json(receipt).dump(); }

std::vector<Receipt> parse_receipts(const std::vector<std::string>& texts) {
  std::vector<Receipt> receipts;
  for (const std::string& text : texts) {
    if (!text.empty()) receipts.push_back(nlohmann::json::parse(text).get<Receipt>());
  }
  return receipts;
}

SliceWriter::SliceWriter(const fs::path& file, int part, const std::vector<TensorSlice>& slices,
                         OutputFile::Medium medium)
    : receipt_{.location = {part}}, file_(file, lay_out(slices), medium) {}

std::vector<TensorHeading> SliceWriter::lay_out(const std::vector<TensorSlice>& slices) {
  std::vector<TensorHeading> headings;
  for (const TensorSlice& slice : slices) {
    const std::string key = tensor_key(slice.parameter->name, slice.slot);
    const std::vector<int64_t>& shape = slice.parameter->whole_shape();
    for (const auto& [first, values] : patches_of(slice)) {
      headings.push_back(values.numel() == elements_of(shape)
                             ? TensorHeading{key, shape}
                             : TensorHeading{fmt::format("{}{}{}", key, slice_separator, first),
                                             values.sizes().vec()});
      const int64_t rows = std::max<int64_t>(1, band_elements / (values.numel() / values.size(0)));
      std::ranges::move(values.split(rows), std::back_inserter(pieces_));
      receipt_.slices.push_back({key, first, values.sizes().vec()});
      receipt_.shapes[slice.parameter->name] = shape;
      if (has_rectangles(*slice.parameter)) receipt_.version = rectangles_version;
    }
  }
  return headings;
}

bool SliceWriter::write_some() {
  if (pieces_.empty()) return false;
  file_.append(pieces_.front());
  pieces_.pop_front();
  return true;
}

Receipt SliceWriter::finish() {
  while (write_some()) continue;
  receipt_.digest = file_.finish();
  return std::move(receipt_);
}

std::string index_slices(const fs::path& folder, const std::vector<Receipt>& parts) {
  SliceIndexWriter index;
  Shapes shapes;
  Patches patches;
  for (const Receipt& part : parts) {
    shapes.insert(part.shapes.begin(), part.shapes.end());
    for (const auto& [key, first, sizes] : part.slices) {
      const bool is_rectangle = sizes.size() == 2;
      const int64_t width = width_of(shape_of_key(folder, shapes, key));
      index.add(key, {first, is_rectangle ? (sizes[0] - 1) * width + sizes[1] : sizes[0]},
                part.location);
      patches[key].push_back(
          {first, is_rectangle, {.shape = sizes, .elements = elements_of(sizes)}});
    }
  }
  check_whole(folder, shapes, patches);
  return index.bytes();
}

std::shared_ptr<const TensorSource> open_indexed_slices(
    const fs::path& index, Shapes shapes, std::function<fs::path(PartLocation)> locate) {
  return std::make_shared<IndexedSlices>(index, std::move(shapes), std::move(locate));
}

std::shared_ptr<const TensorSource> open_slices(const fs::path& folder,
                                                const std::vector<fs::path>& files, Shapes shapes) {
  Patches patches;
  for (const fs::path& file : files) add_patches(patches, file);
  check_whole(folder, shapes, patches);
  return std::make_shared<ListedSlices>(folder, std::move(shapes), std::move(patches));
}

}  // namespace actorpp
