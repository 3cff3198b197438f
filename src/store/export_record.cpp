#include "store/export_record.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

#include "store/companions.hpp"
#include "store/folder_names.hpp"
#include "store/run_folder.hpp"
#include "store/safetensors.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

bool is_weights(const fs::path& name) {
  const std::string text = name.string();
  return text == folder_names::weights || text == folder_names::adapter_weights ||
         (text.starts_with("model-") && text.find("-of-") != text.npos &&
          text.ends_with(".safetensors") && !name.has_parent_path());
}

bool is_config(const fs::path& name) {
  return name == folder_names::config || name == folder_names::adapter_config;
}

/// Whether transformers or PEFT would read it when they load the folder, or its base.
bool is_model_file(const fs::path& name) {
  if (*name.begin() == folder_names::base && name.has_parent_path()) {
    return is_model_file(name.lexically_relative(folder_names::base));
  }
  return is_weights(name) || is_config(name) || name == folder_names::weight_index ||
         is_companion(name);
}

/// Every entry, by its path within the folder. A folder comes before what is in it.
std::vector<fs::path> entries_within(const fs::path& folder) {
  std::vector<fs::path> names;
  if (!fs::is_directory(folder)) return names;
  for (const fs::path& entry : fs::recursive_directory_iterator(folder)) {
    if (!is_nfs_remnant(entry)) names.push_back(entry.lexically_relative(folder));
  }
  return names;
}

/// Of weights it hashes only the start of each tensor, as reading a large model takes minutes.
/// Empty for a file that is missing, or weights that are cut off.
std::string content_checksum(const fs::path& file) {
  constexpr int64_t sampled_elements = 1024;
  try {
    if (file.extension() != ".safetensors") return digest_file(file).xxh3;
    const InputFile input(file);
    RunningDigest digest;
    for (const auto& [name, tensor] : list_safetensors(file)) {
      const int64_t width = tensor.dtype == "F32"           ? float_bytes
                            : tensor.dtype.ends_with("F16") ? 2
                                                            : 0;
      digest.add(name + input.read_string(tensor.first_byte,
                                          std::min(tensor.elements, sampled_elements) * width));
    }
    return digest.result().xxh3;
  } catch (const InputError&) {
    return "";
  }
}

bool is_ours(const fs::path& folder, const ExportRecord& record, const fs::path& name) {
  const auto found = record.files.find(name);
  return found != record.files.end() && !fs::is_symlink(folder / name) &&
         found->second == content_checksum(folder / name);
}

bool is_usable(const fs::path& file) {
  if (content_checksum(file).empty()) return false;
  return file.extension() != ".json" || json::accept(read_file(file));
}

void link_or_copy(const fs::path& from, const fs::path& to) {
  make_folder(to.parent_path());
  if (fs::is_symlink(from)) return fs::copy_symlink(from, to);
  std::error_code no_links;
  fs::create_hard_link(from, to, no_links);
  if (no_links) fs::copy_file(from, to);
}

}  // namespace

bool holds_model(const fs::path& folder) {
  std::error_code absent;
  return std::ranges::any_of(fs::directory_iterator(folder, absent), [](const fs::path& entry) {
    return is_weights(entry.filename()) || is_config(entry.filename());
  });
}

void write_export_record(const fs::path& folder, int64_t step, const PinnedInputs& inputs) {
  json record = {{"step", step}, {"inputs", inputs}};
  for (const fs::path& name : entries_within(folder)) {
    if (is_model_file(name)) record["files"][name.string()] = content_checksum(folder / name);
  }
  write_file_atomically(folder / export_record_name, record.dump(1) + "\n");
}

std::optional<ExportRecord> read_export_record(const fs::path& folder) {
  if (!fs::is_regular_file(folder / export_record_name)) return {};
  try {
    const json record = json::parse(read_file(folder / export_record_name));
    return ExportRecord{record.at("step"), record.at("inputs"), record.at("files")};
  } catch (const json::exception&) {
    return {};
  }
}

bool is_whole_export(const fs::path& folder) {
  if (const auto record = read_export_record(folder)) {
    return std::ranges::all_of(record->files, [&](const auto& entry) {
      const fs::path file = folder / entry.first;
      return file.extension() == ".safetensors" ? content_checksum(file) == entry.second
                                                : is_usable(file);
    });
  }
  std::vector<fs::path> names = entries_within(folder);
  std::erase_if(names, [](const fs::path& name) { return !is_model_file(name); });
  return std::ranges::any_of(names, is_config) && std::ranges::any_of(names, is_weights) &&
         std::ranges::all_of(names, [&](const fs::path& name) { return is_usable(folder / name); });
}

void carry_users_files(const fs::path& folder, const fs::path& staged, int64_t step,
                       const Notify& notify) {
  try {
    const ExportRecord record = read_export_record(folder).value_or(ExportRecord());
    const fs::path aside = unused_path(folder / fmt::format("before-step-{}", step)).filename();
    std::vector<std::string> moved;
    for (const fs::path& name : entries_within(folder)) {
      if (name == export_record_name || is_ours(folder, record, name)) continue;
      if (fs::is_directory(fs::symlink_status(folder / name))) {
        if (name == template_folder || name == folder_names::base) continue;
        fs::create_directory(staged / name, folder / name);
        continue;
      }
      const bool clashes = is_model_file(name) || fs::exists(staged / name);
      link_or_copy(folder / name, clashes ? staged / aside / name : staged / name);
      if (clashes) moved.push_back(name);
    }
    if (moved.empty() || !notify) return;
    notify(
        fmt::format("warning: {} had files that its last export did not write so: {}. They are "
                    "now in {}",
                    folder.string(), fmt::join(moved, ", "), (folder / aside).string()));
  } catch (const fs::filesystem_error& error) {
    throw RunError(fmt::format("cannot keep {} beside a new export: {}. Move it out, and run again",
                               error.path1().string(), error.code().message()));
  }
}

void remove_export(const fs::path& folder) {
  const auto record = read_export_record(folder);
  if (!record) return;
  for (const fs::path& name : entries_within(folder)) {
    if (is_ours(folder, *record, name)) fs::remove(folder / name);
  }
  fs::remove(folder / export_record_name);
  for (const fs::path& inner : {folder / template_folder, folder / folder_names::base, folder}) {
    std::error_code not_empty;
    if (fs::is_directory(fs::symlink_status(inner))) fs::remove(inner, not_empty);
  }
}

}  // namespace actorpp
