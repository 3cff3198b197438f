#include "data/sources.hpp"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <map>
#include <set>
#include <span>

#include "base/text.hpp"
#include "data/formats.hpp"
#include "dsl/nearest.hpp"
#include "store/files.hpp"

namespace actorpp::data {
namespace {

namespace fs = std::filesystem;

const std::map<std::string, Format> formats_by_extension = {{".txt", Format::Text},
                                                            {".jsonl", Format::Records},
                                                            {".json", Format::Records},
                                                            {".ndjson", Format::Records},
                                                            {".jsonlines", Format::Records},
                                                            {".bin", Format::Megatron},
                                                            {".idx", Format::Megatron},
                                                            {".parquet", Format::Parquet},
                                                            {".arrow", Format::Arrow},
                                                            {".csv", Format::Csv},
                                                            {".tsv", Format::Tsv}};
const std::map<std::string, std::string> compressions = {
    {".gz", "gzip"}, {".gzip", "gzip"}, {".zst", "zstd"}, {".zstd", "zstd"}, {".bz2", "bz2"}};
/// Formats that are refused, since they would otherwise be trained on silently as plain text.
constexpr auto foreign_extensions = std::to_array<std::string_view>(
    {".zip", ".xz", ".tar", ".tgz", ".7z", ".lz4", ".npy", ".npz", ".pt", ".pkl", ".xlsx", ".docx",
     ".pdf", ".feather", ".gz", ".zst", ".bz2"});

bool is_hidden(const fs::path& path) { return path.filename().string().starts_with('.'); }

/// The extension of what a file holds, in lower case, and its compression.
std::pair<std::string, std::string> extension_of(const fs::path& path) {
  const std::string last = lower_case(path.extension().string());
  const auto found = compressions.find(last);
  if (found == compressions.end()) return {last, ""};
  return {lower_case(path.stem().extension().string()), found->second};
}

Input file_input(const fs::path& path) {
  const auto [extension, compression] = extension_of(path);
  const auto known = formats_by_extension.find(extension);
  const Format format = known == formats_by_extension.end() ? Format::Text : known->second;
  const bool is_binary =
      format == Format::Megatron || format == Format::Parquet || format == Format::Arrow;
  if (std::ranges::count(foreign_extensions, extension) > 0 ||
      (is_binary && !compression.empty())) {
    refuse_path(path,
                "{}{} files are not read; unpack it, or convert it to JSONL (.jsonl), Parquet or "
                "plain text (.txt)",
                extension, compression.empty() ? "" : path.extension().string());
  }
  return {path, format, compression};
}

bool is_saved_dataset(const fs::path& folder) {
  return fs::exists(folder / "dataset_dict.json") ||
         (fs::exists(folder / "state.json") && fs::exists(folder / "dataset_info.json"));
}

/// A Megatron pair counts once.
void add_file(std::vector<Input>& inputs, const fs::path& file) {
  const bool is_index = extension_of(file).first == ".idx";
  if (is_index && !inputs.empty() &&
      fs::path(inputs.back().path).replace_extension() == fs::path(file).replace_extension()) {
    return;
  }
  inputs.push_back(file_input(file));
}

/// The outermost one between `top` and the file, or else an empty path.
fs::path saved_dataset_around(const fs::path& file, fs::path top) {
  for (const fs::path& name : file.parent_path().lexically_relative(top)) {
    top /= name;
    if (is_saved_dataset(top)) return top;
  }
  return {};
}

void add_folder(std::vector<Input>& inputs, const fs::path& folder, const Notify& notify) {
  if (is_saved_dataset(folder)) return inputs.push_back({folder, Format::Dataset});
  std::vector<std::string> left_out;
  std::string held_out;
  const size_t before = inputs.size();
  for (const fs::path& file : files_beneath(folder)) {
    const std::string name = file.lexically_relative(folder);
    if (const fs::path dataset = saved_dataset_around(file, folder); !dataset.empty()) {
      if (inputs.empty() || inputs.back().path != dataset)
        inputs.push_back({dataset, Format::Dataset});
      continue;
    }
    const bool describes = file.filename().string().starts_with("dataset_info");
    if (describes || !formats_by_extension.contains(extension_of(file).first)) {
      left_out.push_back(name);
      continue;
    }
    add_file(inputs, file);
    if (name.starts_with("test") || name.starts_with("val")) held_out = name;
  }
  if (inputs.size() == before) {
    refuse_path(folder, "this folder has no data files, which end in {}; name one that has",
                fmt::join(std::views::keys(formats_by_extension), ", "));
  }
  if (!left_out.empty()) {
    notify(fmt::format("{}: {} of another kind left out, such as {}", folder.string(),
                       counted(std::ssize(left_out), "file"), left_out.front()));
  }
  if (!held_out.empty() && inputs.size() > before + 1) {
    notify(fmt::format(
        R"({}: all of its data files are read, {} too; for one split, add split = "NAME")",
        folder.string(), held_out));
  }
}

/// Adds the paths beneath `start` that match the names of `pattern`, where "**" is any folders.
void match_glob(const fs::path& start, std::span<const fs::path> pattern,
                std::set<fs::path>& found) {
  if (pattern.empty()) {
    found.insert(start);
    return;
  }
  std::error_code absent;
  const bool any_depth = pattern.front() == "**";
  if (any_depth && pattern.size() > 1) match_glob(start, pattern.subspan(1), found);
  if (fs::exists(start / pattern.front(), absent)) {
    return match_glob(start / pattern.front(), pattern.subspan(1), found);
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(start, absent)) {
    if (fnmatch(pattern.front().c_str(), entry.path().filename().c_str(), FNM_PERIOD) != 0)
      continue;
    const bool descends = any_depth && pattern.size() > 1;
    if (descends && (!entry.is_directory() || entry.is_symlink())) continue;
    match_glob(entry, descends ? pattern : pattern.subspan(1), found);
  }
}

/// Empty if the path names nothing.
std::vector<Input> inputs_of(const fs::path& path, const Topology::Data::Source& options,
                             const Notify& notify) {
  std::error_code error;
  if (!options.split.empty()) {
    if (path.is_absolute() && !fs::is_directory(path, error)) return {};
    return {{path, Format::Dataset, "", options}};
  }
  if (!fs::exists(path, error) && fs::exists(megatron_file(path, ".bin", ".BIN"), error)) {
    return {{megatron_file(path, ".bin", ".BIN"), Format::Megatron}};
  }
  std::set<fs::path> found;
  if (fs::exists(path, error)) {
    found = {path};
  } else {
    const fs::path rest = path.relative_path();
    match_glob(path.root_path(), std::vector(rest.begin(), rest.end()), found);
  }
  std::vector<Input> inputs;
  fs::path folder;  // a glob may match one, and then its files too
  for (const fs::path& each : found) {
    if (!folder.empty() && *each.lexically_relative(folder).begin() != "..") continue;
    fs::is_directory(each) ? add_folder(inputs, folder = each, notify) : add_file(inputs, each);
  }
  const auto is_empty = [&](const Input& input) { return fs::file_size(input.path, error) == 0; };
  if (!std::ranges::all_of(inputs, is_empty)) {
    if (const auto empty = static_cast<int64_t>(std::erase_if(inputs, is_empty))) {
      notify(fmt::format("{}: {} left out", path.string(), counted(empty, "empty file")));
    }
  }
  return inputs;
}

}  // namespace

std::vector<fs::path> files_beneath(const fs::path& folder) {
  std::vector<fs::path> files;
  try {
    for (fs::recursive_directory_iterator next(folder,
                                               fs::directory_options::follow_directory_symlink);
         next != fs::recursive_directory_iterator(); ++next) {
      if (is_hidden(*next)) next.disable_recursion_pending();
      if (!is_hidden(*next) && !next->is_directory()) files.push_back(*next);
    }
  } catch (const fs::filesystem_error& error) {
    refuse_path(folder, "cannot list it: {}", error.code().message());
  }
  std::ranges::sort(files);
  return files;
}

std::string data_key(const Topology& topology, DataUse use) {
  return use == DataUse::Train || topology.data.eval_fraction > 0 ? "data.train" : "data.eval";
}

std::vector<Entry> find_entries(const Topology& topology, DataUse use, const Notify& notify) {
  const std::string key = data_key(topology, use);
  const bool training = key == "data.train";
  const auto& paths = training ? topology.data.train : topology.data.eval;
  auto options = training ? topology.data.train_sources : topology.data.eval_sources;
  options.resize(paths.size());
  if (paths.empty()) topology.refuse(key, "is not set; name a file, or a list of files");
  std::vector<Entry> entries;
  for (size_t index = 0; index < paths.size(); ++index) {
    const fs::path& path = paths[index];
    entries.push_back({path, options[index].weight, inputs_of(path, options[index], notify)});
    if (!entries.back().inputs.empty()) continue;
    const bool typed = topology.origins.contains(key) && topology.origins.at(key) == "--set";
    const bool is_glob = path.string().find_first_of("*?[") != std::string::npos;
    topology.refuse(
        key,
        fmt::format("{} {}; a relative path starts at {}{}", path.string(),
                    is_glob ? "matches no file" : "does not exist or cannot be reached",
                    typed ? "the working directory" : "the topology file's folder",
                    is_glob || path.has_extension()
                        ? ""
                        : R"(. A dataset on the hub is { path = "OWNER/NAME", split = "train" })"));
  }
  return entries;
}

}  // namespace actorpp::data
