#include "data/cache.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <optional>
#include <random>
#include <system_error>
#include <utility>

#include "actorpp/error.hpp"
#include "data/data_file.hpp"

namespace actorpp::data {
namespace {

namespace fs = std::filesystem;

/// Ends a token file, so that one cut short by a copy or a full disk is not mistaken for whole.
struct Trailer {
  Contents contents;
  uint64_t key = 0;
  int64_t file_bytes = 0;
};

[[noreturn]] void cannot_write(const fs::path& file, const std::error_code& error) {
  throw InputError(
      fmt::format("cannot write to the cache {}: {}; set ACTORPP_CACHE to a writable folder",
                  file.parent_path().string(), error.message()));
}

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
  const DataFile file(path);
  if (std::cmp_less(file.size(), sizeof(Trailer))) return std::nullopt;
  const auto trailer = file.read<Trailer>(file.size() - sizeof(Trailer));
  if (trailer.key != key || trailer.file_bytes != file.size()) return std::nullopt;
  return Part{path, file.size(), true, trailer.contents};
}

}  // namespace

fs::path cache_path(uint64_t key, std::string_view extension) {
  return cache_folder() / fmt::format("{:016x}.{}", key, extension);
}

Draft::Draft(fs::path destination) : destination_(std::move(destination)) {
  std::error_code error;
  fs::create_directories(destination_.parent_path(), error);
  if (error) cannot_write(destination_, error);
  path_ =
      fmt::format("{}.{}-{:08x}.partial", destination_.string(), getpid(), std::random_device()());
  out_.open(path_, std::ios::binary);
  check();
}

Draft::~Draft() {
  std::error_code already_published;
  fs::remove(path_, already_published);
}

void Draft::check() const {
  if (!out_) cannot_write(destination_, {errno, std::generic_category()});
}

void Draft::append(std::string_view bytes) {
  out_ << bytes;
  size_ += std::ssize(bytes);
  check();
}

void Draft::append(Draft& other) {
  other.out_.flush();
  other.check();
  DataFile(other.path_).for_each_block([&](std::string_view block) { append(block); });
}

void Draft::publish() {
  out_.close();
  check();
  const int descriptor = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  std::error_code error;
  if (descriptor < 0 || fsync(descriptor) != 0) error.assign(errno, std::generic_category());
  close(descriptor);
  if (!error) fs::rename(path_, destination_, error);
  if (error) cannot_write(destination_, error);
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
