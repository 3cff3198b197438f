#include "store/checkpoint.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <functional>
#include <map>

#include "actorpp/error.hpp"
#include "store/companions.hpp"
#include "store/manifest.hpp"
#include "store/slice_files.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view step_prefix = "step-";

fs::path checkpoints_folder(const fs::path& run_dir) { return run_dir / "checkpoints"; }

fs::path step_folder(const fs::path& run_dir, int64_t step) {
  return checkpoints_folder(run_dir) / fmt::format("{}{}", step_prefix, step);
}

/// A folder that cannot be listed must not pass for an empty one: the run would start again.
std::vector<fs::path> entries(const fs::path& run_dir) {
  const fs::path folder = checkpoints_folder(run_dir);
  std::error_code error;
  const fs::directory_iterator first(folder, error);
  if (error && fs::exists(fs::symlink_status(folder))) {
    throw InputError(fmt::format("{}: cannot read it: {}", folder.string(), error.message()));
  }
  return {first, fs::directory_iterator()};
}

/// Newest first.
std::map<int64_t, fs::path, std::greater<>> published(const fs::path& run_dir) {
  std::map<int64_t, fs::path, std::greater<>> folders;
  for (const fs::path& entry : entries(run_dir)) {
    const std::string name = entry.filename().string();
    if (!name.starts_with(step_prefix)) continue;
    int64_t step = 0;
    std::from_chars(name.data() + step_prefix.size(), name.data() + name.size(), step);
    if (entry == step_folder(run_dir, step)) folders[step] = entry;
  }
  return folders;
}

}  // namespace

std::string write_checkpoint_part(const fs::path& run_dir, int64_t step, int part,
                                  const std::vector<TensorSlice>& slices) {
  Contents contents;
  for (const TensorSlice& slice : slices) {
    if (slice.values.numel() == 0) continue;
    const ParameterSpec& parameter = *slice.parameter;
    contents.shapes[parameter.name] = parameter.whole_shape();
    if (parameter.cut && parameter.cut->dimension > 0) contents.version = rectangles_version;
  }
  if (!contents.shapes.empty()) {
    const std::string name = fmt::format("part-{:05}.safetensors", part);
    contents.files[name] = write_slices(staging_path(step_folder(run_dir, step)) / name, slices);
  }
  return to_receipt(contents);
}

void publish_checkpoint(const fs::path& run_dir, const CheckpointState& state,
                        const std::vector<std::string>& receipts, const ExportSources& sources,
                        int keep) {
  const fs::path folder = step_folder(run_dir, state.step);
  const fs::path staged = staging_path(folder);
  Manifest manifest{.state = state};
  manifest.contents.files = copy_companions(sources, staged);
  for (const std::string& receipt : receipts) {
    Contents part = from_receipt(receipt);
    manifest.contents.files.merge(part.files);
    manifest.contents.shapes.merge(part.shapes);
    manifest.contents.version = std::max(manifest.contents.version, part.version);
  }
  write_manifest(staged, manifest);
  try {
    open_checkpoint(staged);  // no good checkpoint gives way to one that could not be read
  } catch (const InputError& error) {
    throw RunError(
        fmt::format("the checkpoint of step {} is incomplete: {}. Every host must see "
                    "the same output.dir",
                    state.step, error.what()));
  }
  sync_folder(run_dir);
  publish_folder(folder);

  int kept = 1;
  for (const auto& [step, older] : published(run_dir)) {
    if (step < state.step && ++kept > keep) retire_folder(older);
  }
}

std::optional<fs::path> newest_checkpoint(const fs::path& run_dir, const Notify& notify) {
  std::vector<std::string> damage;
  for (const auto& [step, folder] : published(run_dir)) {
    try {
      verify_checkpoint(folder);
    } catch (const NewerFormat&) {
      throw;
    } catch (const InputError& error) {
      damage.emplace_back(error.what());
      continue;
    }
    for (const std::string& problem : damage) {
      if (notify) notify(fmt::format("warning: passing over a damaged checkpoint: {}", problem));
    }
    return folder;
  }
  if (damage.empty()) return std::nullopt;
  throw InputError(fmt::format(
      "every checkpoint of {} is damaged:\n  {}\nRestore one from a copy, or choose another "
      "output.dir to start again",
      run_dir.string(), fmt::join(damage, "\n  ")));
}

int64_t last_published_step(const fs::path& run_dir) {
  const auto folders = published(run_dir);
  return folders.empty() ? 0 : folders.begin()->first;
}

void tidy_checkpoints(const fs::path& run_dir, int64_t step) {
  for (const fs::path& entry : entries(run_dir)) {
    if (is_staging_path(entry)) remove_folder(entry);
  }
  for (const auto& [later, folder] : published(run_dir)) {
    if (later <= step) break;
    const fs::path aside = folder.parent_path() / ("damaged-" + folder.filename().string());
    remove_folder(aside);
    rename_durably(folder, aside);
  }
}

}  // namespace actorpp
