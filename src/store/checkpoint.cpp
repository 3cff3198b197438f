#include "store/checkpoint.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <ATen/ops/empty.h>
#include <algorithm>
#include <charconv>
#include <functional>
#include <map>
#include <ranges>

#include "actorpp/error.hpp"
#include "store/companions.hpp"
#include "store/manifest.hpp"
#include "store/safetensors.hpp"
#include "store/shards.hpp"
#include "store/slice_files.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view step_prefix = "step-";
constexpr int frozen_part = -1;

std::string part_name(int part) {
  return part == frozen_part ? "part-frozen.safetensors"
                             : fmt::format("part-{:05}.safetensors", part);
}

fs::path checkpoints_folder(const fs::path& run_dir) { return run_dir / "checkpoints"; }

/// Throws if the folder cannot be listed: taking it for empty would restart the run from step 0.
std::vector<fs::path> entries(const fs::path& run_dir) {
  const fs::path folder = checkpoints_folder(run_dir);
  std::error_code error;
  const fs::directory_iterator first(folder, error);
  if (error && fs::exists(fs::symlink_status(folder))) {
    refuse_path(folder, "cannot read it: {}", error.message());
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
    if (entry == checkpoint_folder(run_dir, step)) folders[step] = entry;
  }
  return folders;
}

bool is_checkpoint_file(const fs::path& name) {
  return name == manifest_name || name == index_name || name == template_folder ||
         is_companion(name) || is_nfs_remnant(name) ||
         (name.string().starts_with("part-") && name.extension() == ".safetensors");
}

void retire(const fs::path& folder, const Notify& notify) {
  const fs::path kept =
      unused_path(folder.parent_path() / ("files-of-" + folder.filename().string()));
  std::error_code error;
  for (const fs::path& entry : std::vector<fs::path>(fs::directory_iterator(folder, error), {})) {
    if (error || is_checkpoint_file(entry.filename())) continue;
    fs::create_directory(kept, error);
    if (!error) fs::rename(entry, kept / entry.filename(), error);
    if (!error && notify) notify(fmt::format("moved {} to {}", entry.string(), kept.string()));
  }
  if (!error) return discard_folder(folder, notify);
  if (notify)
    notify(fmt::format("warning: cannot delete {}: {}", folder.string(), error.message()));
}

void check_size(const fs::path& file, const FileDigest& expected) {
  const int64_t bytes = InputFile(file).size();
  if (bytes != expected.bytes) refuse_path(file, "it has {} bytes, not {}", bytes, expected.bytes);
}

}  // namespace

fs::path checkpoint_folder(const fs::path& run_dir, int64_t step) {
  return checkpoints_folder(run_dir) / fmt::format("{}{}", step_prefix, step);
}

void refuse_diverged(const std::vector<TensorSlice>& slices) {
  constexpr int64_t samples = 256;
  constexpr double largest_weight = 1e6;
  for (const TensorSlice& slice : slices) {
    const int64_t elements = slice.values.numel();
    // Only a user's frozen weights are still on a device, and fp8's statistics share the weights'
    // slot.
    if (slice.slot != weight_slot || elements == 0 || !slice.values.is_cpu() ||
        !slice.parameter->name.ends_with(".weight")) {
      continue;
    }
    const at::Tensor some = slice.values.view({-1}).slice(0, 0, elements, 1 + elements / samples);
    if (2 * some.abs().le(largest_weight).sum().item<int64_t>() >= some.numel()) continue;
    throw RunError(fmt::format(
        "most of {} is not finite or above {:g}, so the run has diverged, and these weights are "
        "not saved; lower optimizer.lr, or check the data",
        slice.parameter->name, largest_weight));
  }
}

std::string write_checkpoint_part(const fs::path& run_dir, int64_t step, int part,
                                  const std::vector<TensorSlice>& slices) {
  const auto has_values = [](const TensorSlice& slice) { return slice.values.numel() > 0; };
  if (std::ranges::none_of(slices, has_values)) return "";
  const fs::path file = staging_path(checkpoint_folder(run_dir, step)) / part_name(part);
  return receipt_text(SliceWriter(file, part, slices).finish());
}

std::string write_frozen_part(const fs::path& run_dir, const CheckpointState& state,
                              const ModelSpec& model, const TensorSource& weights) {
  Receipt receipt{.location = {frozen_part}};
  std::vector<const ParameterSpec*> parameters;
  std::vector<TensorHeading> headings;
  for (const BucketSpec& bucket : model.buckets) {
    for (const ParameterSpec& parameter : bucket.parameters) {
      if (!parameter.frozen || (state.omits_base && !parameter.in_adapter_file())) continue;
      parameters.push_back(&parameter);
      headings.push_back({parameter.name, receipt.shapes[parameter.name] = parameter.shape});
      receipt.slices.push_back({parameter.name, 0, {parameter.elements()}});
    }
  }
  if (parameters.empty()) return "";
  const std::string name = part_name(frozen_part);
  SafetensorsWriter writer(staging_path(checkpoint_folder(run_dir, state.step)) / name, headings);
  const at::Tensor buffer = at::empty({buffer_bytes}, at::kFloat);
  for (const ParameterSpec* parameter : parameters) {
    for (int64_t first = 0; first < parameter->elements(); first += buffer.numel()) {
      const at::Tensor piece = buffer.slice(0, 0, parameter->elements() - first);
      weights.read(*parameter, weight_slot, first, piece);
      writer.append(piece);
    }
  }
  receipt.digest = writer.finish();
  return receipt_text(receipt);
}

fs::path best_link(const fs::path& run_dir) { return checkpoints_folder(run_dir) / "best"; }

void link_best_checkpoint(const fs::path& run_dir, int64_t step) {
  const fs::path link = best_link(run_dir);
  std::error_code error;
  if (step == 0) {
    if (fs::is_symlink(link, error)) fs::remove(link, error);
    return;
  }
  const fs::path staged = staging_path(link);
  fs::remove(staged, error);
  fs::create_directory_symlink(checkpoint_folder(run_dir, step).filename(), staged, error);
  if (error) throw RunError(fmt::format("cannot write {}: {}", link.string(), error.message()));
  rename_durably(staged, link);
}

void publish_checkpoint(const fs::path& run_dir, const CheckpointState& state,
                        const std::vector<std::string>& receipts, const Companions& companions) {
  const fs::path folder = checkpoint_folder(run_dir, state.step);
  const fs::path staged = staging_path(folder);
  Manifest manifest{.state = state};
  Contents& contents = manifest.contents;
  contents.files = write_companions(companions, staged);
  if (state.omits_base) contents.version = baseless_version;
  try {
    // Older checkpoints are deleted next, so this one must be whole.
    const std::vector<Receipt> parts = parse_receipts(receipts);
    for (const Receipt& part : parts) {
      const std::string name = part_name(part.location.part);
      check_size(staged / name, contents.files[name] = part.digest);
      contents.shapes.insert(part.shapes.begin(), part.shapes.end());
      contents.version = std::max(contents.version, part.version);
    }
    contents.files[index_name] = write_file(staged / index_name, index_slices(staged, parts));
  } catch (const InputError& error) {
    throw RunError(
        fmt::format("the checkpoint of step {} is incomplete: {}. Every node must see "
                    "the same output.dir",
                    state.step, error.what()));
  }
  write_manifest(staged, manifest);
  sync_folder(run_dir);
  publish_folder(folder);
}

void retire_checkpoints(const fs::path& run_dir, int64_t step, int keep, const Notify& notify) {
  std::error_code none;
  const fs::path best = fs::read_symlink(best_link(run_dir), none);
  for (const auto& [older, folder] : published(run_dir)) {
    if (older <= step && keep-- <= 0 && folder.filename() != best) retire(folder, notify);
  }
}

std::optional<fs::path> newest_checkpoint(const fs::path& run_dir, const Notify& notify,
                                          const CheckFiles& check) {
  std::vector<std::string> damage;
  for (const auto& [step, folder] : published(run_dir)) {
    try {
      verify_checkpoint(folder, check);
    } catch (const NewerFormat&) {
      throw;
    } catch (const Unreadable&) {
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
  throw DamagedCheckpoints(fmt::format("every checkpoint of {} is damaged:\n  {}", run_dir.string(),
                                       fmt::join(damage, "\n  ")));
}

int64_t last_published_step(const fs::path& run_dir) {
  const auto folders = published(run_dir);
  return folders.empty() ? 0 : folders.begin()->first;
}

bool has_checkpoint(const fs::path& run_dir) {
  return std::ranges::any_of(published(run_dir) | std::views::values, is_checkpoint);
}

void tidy_checkpoints(const fs::path& run_dir, int64_t step, const Notify& notify) {
  for (const fs::path& entry : entries(run_dir)) {
    if (is_staging_path(entry)) discard_folder(entry, notify);
  }
  for (const auto& [later, folder] : published(run_dir)) {
    if (later <= step) break;
    const fs::path aside = folder.parent_path() / ("damaged-" + folder.filename().string());
    rename_durably(folder, unused_path(aside));
  }
}

bool is_checkpoint(const fs::path& folder) { return fs::exists(folder / manifest_name); }

OpenCheckpoint open_checkpoint(const fs::path& folder) {
  return open_checkpoint(folder, read_manifest(folder));
}

OpenCheckpoint open_checkpoint(const fs::path& folder, const Manifest& manifest) {
  const Contents& contents = manifest.contents;
  std::vector<fs::path> parts;
  for (const auto& [name, digest] : contents.files) {
    check_size(folder / name, digest);
    if (name.ends_with(".safetensors")) parts.push_back(folder / name);
  }
  if (!contents.files.contains(index_name)) {
    return {manifest.state, open_slices(folder, parts, contents.shapes)};
  }
  const auto locate = [folder](PartLocation location) { return folder / part_name(location.part); };
  return {manifest.state, open_indexed_slices(folder / index_name, contents.shapes, locate)};
}

void check_files(const fs::path& folder, const Digests& files) {
  for (const auto& [name, expected] : files) {
    const fs::path file = folder / name;
    check_size(file, expected);
    if (digest_file(file).xxh3 != expected.xxh3) {
      refuse_path(file, "its checksum does not match");
    }
  }
}

std::vector<Digests> divide_files(const Digests& files, int ranks) {
  std::vector<Digests> shares(ranks);
  for (int next = 0; const auto& file : files) shares[next++ % ranks].insert(file);
  return shares;
}

void verify_checkpoint(const fs::path& folder, const CheckFiles& check) {
  check(folder, read_manifest(folder).contents.files);
}

}  // namespace actorpp
