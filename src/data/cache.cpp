#include "data/cache.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <sys/stat.h>
#include <cstdlib>
#include <optional>
#include <random>
#include <system_error>
#include <utility>

#include "actorpp/error.hpp"
#include "store/run_folder.hpp"

namespace actorpp::data {
namespace {

namespace fs = std::filesystem;

/// Ends a token file, so that one cut short by a copy or a full disk is not mistaken for whole.
struct Trailer {
  Contents contents;
  uint64_t key = 0;
  int64_t file_bytes = 0;
};

fs::path cache_folder() {
  for (const auto& [variable, below] : {std::pair{"ACTORPP_CACHE", ""},
                                        {"XDG_CACHE_HOME", "actorpp"},
                                        {"HOME", ".cache/actorpp"}}) {
    const char* folder = std::getenv(variable);
    if (folder != nullptr && *folder != '\0') return fs::absolute(folder) / below;
  }
  throw InputError("HOME is not set; set ACTORPP_CACHE to a folder for converted data");
}

std::optional<Part> find_part(const fs::path& path, uint64_t key) {
  std::error_code absent;
  if (!fs::exists(path, absent)) return std::nullopt;
  const InputFile file(path);
  if (std::cmp_less(file.size(), sizeof(Trailer))) return std::nullopt;
  const auto trailer = file.read<Trailer>(file.size() - sizeof(Trailer));
  if (trailer.key != key || trailer.file_bytes != file.size()) return std::nullopt;
  return Part{path, file.size(), true, trailer.contents};
}

}  // namespace

void write_to_cache(const std::function<void()>& write) {
  try {
    write();
  } catch (const RunError& error) {
    throw InputError(fmt::format("{}, or set ACTORPP_CACHE to another folder", error.what()));
  }
}

fs::path cache_path(uint64_t key, std::string_view extension) {
  return cache_folder() / fmt::format("{:016x}.{}", key, extension);
}

Draft::Draft(fs::path destination)
    : destination_(std::move(destination)),
      path_(fmt::format("{}.{}-{:08x}.partial", destination_.string(), getpid(),
                        std::random_device()())) {
  write_to_cache([&] { file_.emplace(path_); });
}

void Draft::flush() {
  write_to_cache([&] { file_->write(pending_.data(), std::ssize(pending_)); });
  pending_.clear();
}

void Draft::append(std::string_view bytes) {
  pending_ += bytes;
  size_ += std::ssize(bytes);
  if (std::ssize(pending_) >= buffer_bytes) flush();
}

void Draft::append(Draft& other) {
  other.flush();
  InputFile(other.path_).for_each_block([&](std::string_view block) { append(block); });
}

void Draft::publish() {
  flush();
  write_to_cache([&] {
    file_->finish();
    rename_durably(path_, destination_);
  });
}

std::string remembered(const std::vector<fs::path>& files, std::string_view what,
                       const Notify& notify, const std::function<std::string()>& compute) {
  constexpr int64_t least_bytes = 1 << 16;  // smaller files are read as fast as an entry
  int64_t bytes = 0;
  const auto state = [&] {
    RunningDigest key;
    key.add(what);
    for (const fs::path& file : files) {
      struct stat status{};
      if (stat(file.c_str(), &status) == 0) bytes += status.st_size;
      key.add(fmt::format(" {} {} {} {}.{} {}.{}", file.string(), status.st_ino, status.st_size,
                          status.st_mtim.tv_sec, status.st_mtim.tv_nsec, status.st_ctim.tv_sec,
                          status.st_ctim.tv_nsec));
    }
    return key.value();
  };
  const uint64_t key = state();
  if (bytes < least_bytes) return compute();
  try {
    const fs::path path = cache_path(key, "checked");
    if (std::error_code absent; fs::exists(path, absent)) {
      std::string kept = read_file(path);
      if (kept.ends_with('\n')) return kept.substr(0, kept.size() - 1);
    }
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): writing it fails too, and says so
  }
  std::string result = compute();
  if (state() != key)
    refuse_path(files.front(), "changed while it was read; start again once it is whole");
  try {
    Draft draft(cache_path(key, "checked"));
    draft.append(result + "\n");
    draft.publish();
  } catch (const InputError& error) {
    notify(fmt::format("warning: {}; until then each start reads all of {}", error.what(),
                       files.front().string()));
  }
  return result;
}

std::string remembered_digest(const fs::path& file, const Notify& notify) {
  return remembered({file}, "digest", notify, [&] { return digest_file(file).xxh3; });
}

Part remembered_part(const std::vector<fs::path>& files, std::string_view what,
                     const Notify& notify, const std::function<Part()>& compute) {
  const Part part =
      part_from_text(remembered(files, what, notify, [&] { return to_text(compute()); }));
  std::error_code absent;
  return std::cmp_equal(fs::file_size(part.file, absent), part.file_bytes) ? part : compute();
}

std::string read_summary(const Part& part) {
  const Contents& contents = part.contents;
  const auto first =
      static_cast<int64_t>(contents.index_offset + contents.count * sizeof(IndexEntry));
  return InputFile(part.file).read_string(first, part.file_bytes - first - sizeof(Trailer));
}

Part cached_part(uint64_t key, const std::function<Contents(Draft&)>& convert) {
  const fs::path path = cache_path(key, "tokens");
  if (auto part = find_part(path, key)) return *part;

  Draft draft(path);
  const Contents contents = convert(draft);
  // Another job may have finished first, and on a network file system replacing its file would
  // break its reads.
  if (auto part = find_part(path, key)) return *part;
  const Trailer trailer{contents, key, draft.size() + static_cast<int64_t>(sizeof(Trailer))};
  draft.append(bytes_of(&trailer));
  draft.publish();
  return {path, trailer.file_bytes, true, contents};
}

}  // namespace actorpp::data
