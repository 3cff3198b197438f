#include "data/data_file.hpp"

#include <fmt/format.h>

#include <array>

#include "data/cache.hpp"
#include "data/progress_bar.hpp"

namespace actorpp::data {

DataFile::DataFile(Input input, std::unique_ptr<Python>& reader, Notify notify)
    : input_(std::move(input)),
      reader_(reader),
      notify_(std::move(notify)),
      origin_{input_.path.string() +
                  (input_.options.split.empty() ? "" : ", split " + input_.options.split),
              input_.format != Format::Text && input_.format != Format::Records} {}

DataFile::~DataFile() {
  content_.reset();
  std::error_code absent;
  if (!unpacked_.empty()) std::filesystem::remove(unpacked_, absent);
}

std::string DataFile::digest() const {
  const auto of_file = [&](const auto& file) { return remembered_digest(file, notify_); };
  if (is_plain()) return of_file(input_.path);
  const auto& [weight, split, name, revision] = input_.options;
  std::string all = fmt::format("{} {} {:?} {:?} {:?} ", static_cast<int>(input_.format),
                                input_.compression, split, name, revision);
  if (input_.format != Format::Dataset) return all + of_file(input_.path);
  if (input_.path.is_relative()) return all + input_.path.string();
  for (const auto& file : files_beneath(input_.path)) {
    all += file.lexically_relative(input_.path).string() + of_file(file);
  }
  return all;
}

const InputFile& DataFile::content() {
  if (content_) return *content_;
  if (!is_plain()) unpack();
  const InputFile& file = content_.emplace(is_plain() ? input_.path : unpacked_);
  if (file.size() == 0)
    throw InputError(origin_.name + ": is empty; name a file that holds samples");
  const int mark = file.size() >= 2 ? file.read<uint16_t>(0) : 0;
  if (mark == 0xFEFF || mark == 0xFFFE) origin_.refuse(1, "is UTF-16; save it as UTF-8");
  if (input_.format == Format::Text &&
      file.read_string(0, std::min<int64_t>(2, file.size())) == "{\"") {
    notify_(origin_.name + ": is read as plain text; if it holds JSON records, name it .jsonl");
  }
  return file;
}

void DataFile::unpack() {
  constexpr std::array formats = {"bytes", "bytes", "",    "parquet",
                                  "arrow", "csv",   "tsv", "dataset"};
  unpacked_ = private_staging_path(cache_path(0, "unpacked"));
  write_to_cache([&] { make_folder(unpacked_.parent_path()); });
  if (!reader_) reader_ = std::make_unique<Python>(notify_);
  ProgressBar bar("Reading " + input_.path.filename().string(), notify_);
  const nlohmann::json reply =
      reader_->call({{"do", "unpack"},
                     {"path", input_.path.string()},
                     {"to", unpacked_.string()},
                     {"kind", formats.at(static_cast<size_t>(input_.format))},
                     {"compression", input_.compression},
                     {"split", input_.options.split},
                     {"name", input_.options.name},
                     {"revision", input_.options.revision}},
                    [&](const nlohmann::json& piece) { bar.show(piece["done"]); });
  if (!reply.contains("error")) return;
  if (const int64_t row = reply["record"]; row > 0) origin_.refuse(row, reply["error"]);
  throw InputError(fmt::format("{}: {}", origin_.name, reply["error"].get<std::string>()));
}

}  // namespace actorpp::data
