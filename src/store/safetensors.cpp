#include "store/safetensors.hpp"

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

namespace actorpp {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr int64_t length_bytes = sizeof(uint64_t);
constexpr uint64_t max_header_bytes = 100'000'000;  // the format's own limit
constexpr int64_t buffer_elements = buffer_bytes / float_bytes;

std::optional<at::ScalarType> floating_type(const std::string& dtype) {
  if (dtype == "F32") return at::kFloat;
  if (dtype == "BF16") return at::kBFloat16;
  if (dtype == "F16") return at::kHalf;
  if (dtype == "F64") return at::kDouble;
  return std::nullopt;
}

std::optional<at::ScalarType> readable_type(const std::string& dtype) {
  if (dtype == "F8_E4M3") return at::kFloat8_e4m3fn;
  if (dtype == "U8") return at::kByte;
  return floating_type(dtype);
}

[[noreturn]] void refuse(const fs::path& file, const std::string& problem) {
  refuse_path(file, "{}. Download or copy it again", problem);
}

std::string read_header(const InputFile& file) {
  const fs::path& path = file.path();
  constexpr std::string_view pointer_start = "version https://git-lfs";
  if (file.read_string(0, std::min(file.size(), std::ssize(pointer_start))) == pointer_start) {
    refuse_path(path,
                "this is a git-lfs pointer, not the weights. Run `git lfs pull` in its folder");
  }
  if (file.size() < length_bytes) refuse(path, fmt::format("cut off at {} bytes", file.size()));
  const auto length = file.read<uint64_t>(0);
  if (length > max_header_bytes) refuse(path, "not a safetensors file");
  if (static_cast<int64_t>(length) > file.size() - length_bytes) {
    refuse(path, fmt::format("cut off at {} bytes, inside its header", file.size()));
  }
  return file.read_string(length_bytes, static_cast<int64_t>(length));
}

/// Empty if a size is negative or the product overflows.
std::optional<int64_t> scaled_product(const std::vector<int64_t>& shape, int64_t product) {
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(product, size, &product)) return std::nullopt;
  }
  return product;
}

}  // namespace

bool StoredTensor::is_floating() const { return floating_type(dtype).has_value(); }

at::ScalarType StoredTensor::type() const { return readable_type(dtype).value(); }

void StoredTensor::read(int64_t first, const at::Tensor& into) const {
  const int64_t count = into.numel();
  TORCH_CHECK(into.dim() == 1 && first >= 0 && first + count <= elements, "cannot read ",
              into.sizes(), " from element ", first, " of ", elements, " in ", file.string());
  const at::ScalarType type = this->type();
  const auto width = static_cast<int64_t>(c10::elementSize(type));
  const InputFile input(file);
  if (into.is_cpu() && into.is_contiguous() && into.scalar_type() == type) {
    input.read(first_byte + first * width, into.data_ptr(), count * width);
    return;
  }
  const at::Tensor buffer = at::empty({std::min(count, buffer_elements)}, type);
  for (int64_t done = 0; done < count; done += buffer_elements) {
    const int64_t piece = std::min(buffer_elements, count - done);
    input.read(first_byte + (first + done) * width, buffer.data_ptr(), piece * width);
    into.narrow(0, done, piece).copy_(buffer.narrow(0, 0, piece));
  }
}

StoredTensors list_safetensors(const fs::path& file) {
  const InputFile input(file);
  const std::string text = read_header(input);
  const json header = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) refuse(file, "not a safetensors file: its header is not a JSON object");
  const int64_t data_start = length_bytes + std::ssize(text);

  StoredTensors tensors;
  int64_t data_bytes = 0;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const std::string malformed = fmt::format("its header's entry for {} is malformed", name);
    StoredTensor tensor{.file = file};
    int64_t begin = 0;
    int64_t end = 0;
    try {
      entry.at("dtype").get_to(tensor.dtype);
      entry.at("shape").get_to(tensor.shape);
      entry.at("data_offsets").at(0).get_to(begin);
      entry.at("data_offsets").at(1).get_to(end);
    } catch (const json::exception&) {
      refuse(file, malformed);
    }
    const auto elements = scaled_product(tensor.shape, 1);
    if (!elements || begin < 0 || end < begin || end > INT64_MAX - data_start) {
      refuse(file, malformed);
    }
    if (const auto type = readable_type(tensor.dtype)) {
      const auto width = static_cast<int64_t>(c10::elementSize(*type));
      if (scaled_product(tensor.shape, width) != end - begin) refuse(file, malformed);
    }
    tensor.elements = *elements;
    tensor.first_byte = data_start + begin;
    data_bytes = std::max(data_bytes, end);
    tensors.emplace(name, std::move(tensor));
  }
  if (data_start + data_bytes > input.size()) {
    refuse(file, fmt::format("cut off at {} of {} bytes", input.size(), data_start + data_bytes));
  }
  return tensors;
}

SafetensorsWriter::SafetensorsWriter(const fs::path& file,
                                     const std::vector<TensorHeading>& headings,
                                     OutputFile::Medium medium)
    : file_(file, medium), headings_(headings) {
  json header = {{"__metadata__", {{"format", "pt"}}}};
  int64_t end = 0;
  for (const auto& [name, shape, type] : headings) {
    TORCH_CHECK(!header.contains(name), name, " was handed in twice for ", file.string());
    const int64_t elements = scaled_product(shape, 1).value();
    const int64_t begin =
        std::exchange(end, end + elements * static_cast<int64_t>(c10::elementSize(type)));
    elements_left_ += elements;
    const char* dtype = type == at::kFloat ? "F32" : type == at::kHalf ? "F16" : "BF16";
    header[name] = {{"dtype", dtype}, {"shape", shape}, {"data_offsets", {begin, end}}};
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');  // aligns the data for readers that map the file
  const uint64_t length = text.size();
  file_.write(&length, length_bytes);
  file_.write(text.data(), std::ssize(text));
}

void SafetensorsWriter::append(const at::Tensor& values) {
  const at::Tensor flat = values.reshape({-1});
  for (int64_t done = 0; done < flat.numel();) {
    const TensorHeading& heading = headings_.at(heading_);
    const int64_t left = scaled_product(heading.shape, 1).value() - written_;
    const int64_t count = std::min({buffer_elements, flat.numel() - done, left});
    const at::Tensor piece = flat.narrow(0, done, count).to(at::kCPU, heading.type).contiguous();
    if (heading.type == at::kHalf && piece.isinf().any().item<bool>()) {
      throw RunError(fmt::format(R"({} has a value above 65504, which float16 lacks; export it in )"
                                 R"("bfloat16" or "float32")",
                                 heading.name));
    }
    file_.write(piece.const_data_ptr(), static_cast<int64_t>(piece.nbytes()));
    done += count;
    written_ = count == left ? 0 : written_ + count;
    if (count == left) ++heading_;
  }
  elements_left_ -= flat.numel();
}

void SafetensorsWriter::append(const StoredTensor& stored) {
  const at::Tensor buffer = at::empty({std::min(stored.elements, buffer_elements)}, at::kFloat);
  for (int64_t done = 0; done < stored.elements; done += buffer_elements) {
    const at::Tensor piece = buffer.narrow(0, 0, std::min(buffer_elements, stored.elements - done));
    stored.read(done, piece);
    append(piece);
  }
}

FileDigest SafetensorsWriter::finish() {
  TORCH_CHECK(elements_left_ == 0, "the values and the shapes of a safetensors file differ by ",
              elements_left_, " elements");
  return file_.finish();
}

}  // namespace actorpp
