#include "store/snapshots.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "base/retries.hpp"
#include "store/files.hpp"
#include "store/run_folder.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;
using protocol::SnapshotPart;

constexpr const char* run_link = "run";
constexpr const char* record_extension = ".record";

fs::path claim_file(const fs::path& run_dir) { return run_dir / ".snapshots"; }

/// A copy of a run's folder has the same claim, and must not share its snapshots.
std::string snapshot_folder_name(const fs::path& run_dir, const std::string& claim) {
  RunningDigest digest;
  digest.add(fs::weakly_canonical(run_dir).string() + claim);
  return digest.result().xxh3;
}

/// Whole or not.
std::vector<SnapshotPart> parts_in(const fs::path& folder) {
  std::vector<SnapshotPart> parts;
  std::error_code gone;
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(folder, gone), {})) {
    SnapshotPart part;
    if (file.has_extension()) continue;
    // NOLINTNEXTLINE(cert-err34-c,bugprone-unchecked-string-to-number-conversion): our own names
    if (std::sscanf(file.filename().c_str(), "%" SCNx64 "-%" SCNd64 "-%d-%d", &part.start,
                    &part.step, &part.worker, &part.workers) == 4) {
      parts.push_back(part);
    }
  }
  return parts;
}

/// Null if another process has a lock that excludes this one.
std::shared_ptr<void> lock_snapshots(const fs::path& folder, int kind) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  const auto lock = std::shared_ptr<int>(new int(descriptor), [](const int* held) {
    close(*held);
    delete held;
  });
  return descriptor >= 0 && flock(descriptor, kind) == 0 ? lock : nullptr;
}

// Anyone may make a folder of that name in /dev/shm.
bool is_private(const fs::path& folder) {
  struct stat status{};
  return lstat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         status.st_uid == geteuid() && (status.st_mode & 077) == 0;
}

void make_private_folder(const fs::path& folder) {
  const int reason = mkdir(folder.c_str(), 0700) == 0 ? 0 : errno;
  if (is_private(folder)) return;
  throw InputError(fmt::format(
      "checkpoint.snapshot_every: {} {}; name another folder in memory in ACTORPP_SNAPSHOT_DIR",
      folder.string(),
      reason == EEXIST ? "is not a folder that only this user can read"
                       : "cannot be made: " + system_message(reason)));
}

}  // namespace

SnapshotFolder::SnapshotFolder(const fs::path& run_dir, const std::string& claim)
    : path_(snapshots_home() / snapshot_folder_name(run_dir, claim)) {
  make_private_folder(snapshots_home());
  make_private_folder(path_);
  lock_ = lock_snapshots(path_, LOCK_SH);
  std::error_code exists;
  fs::create_directory_symlink(fs::weakly_canonical(run_dir), path_ / run_link, exists);
}

std::vector<SnapshotPart> SnapshotFolder::parts() const {
  std::vector<SnapshotPart> whole = parts_in(path_);
  std::erase_if(whole, [&](const SnapshotPart& part) { return !has(part); });
  return whole;
}

fs::path SnapshotFolder::file_of(const SnapshotPart& part) const {
  return path_ / fmt::format("{:016x}-{}-{}-{}", part.start, part.step, part.worker, part.workers);
}

bool SnapshotFolder::has(const SnapshotPart& part) const {
  return fs::exists(file_of(part) += record_extension);
}

std::string SnapshotFolder::record_of(const SnapshotPart& part) const {
  return read_file(file_of(part) += record_extension);
}

void SnapshotFolder::make_room(const SnapshotPart& part, int64_t kept_step) const {
  const std::vector<SnapshotPart> found = parts_in(path_);
  // From a start's second snapshot on, every worker has taken over what it can of earlier starts'.
  const bool is_second = std::ranges::any_of(found, [&](const SnapshotPart& other) {
    return other.start == part.start && other.worker == part.worker;
  });
  for (const SnapshotPart& other : found) {
    const bool own = other.worker == part.worker;
    if (other.step == kept_step || !(own || (is_second && other.start != part.start))) continue;
    std::error_code gone;  // another rank may be freeing it too
    fs::remove(file_of(other) += record_extension, gone);
    if (own) fs::rename(file_of(other), file_of(part), gone);
    if (!own) fs::remove(file_of(other), gone);
  }
}

void SnapshotFolder::write(const SnapshotPart& part,
                           const std::function<void(const fs::path&)>& writer) const {
  try {
    writer(file_of(part));
  } catch (const RunError& error) {
    std::error_code absent;
    fs::remove(file_of(part), absent);
    throw RunError(fmt::format(
        "{}. `actorpp check` gives the snapshots' size, and ACTORPP_SNAPSHOT_DIR names another "
        "folder for them",
        error.what()));
  }
}

void SnapshotFolder::publish(const SnapshotPart& part, int64_t bytes,
                             const std::string& record) const {
  fs::resize_file(file_of(part), bytes);
  const fs::path staged = private_staging_path(file_of(part));
  OutputFile file(staged, OutputFile::Medium::Memory);
  file.write(record.data(), std::ssize(record));
  file.finish();
  fs::rename(staged, file_of(part) += record_extension);
}

void SnapshotFolder::remove() const {
  // One at a time, since the host's other ranks remove the same files.
  std::error_code gone;
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(path_, gone), {})) {
    fs::remove(file, gone);
  }
  fs::remove(path_, gone);
}

std::string snapshot_claim(const fs::path& run_dir) {
  return read_start(claim_file(run_dir), 4096).value_or("");
}

std::string claim_snapshots(const fs::path& run_dir, const std::string& identity) {
  std::random_device random;
  std::string claim = fmt::format("{} {:08x}{:08x}\n", identity, random(), random());
  write_file_atomically(claim_file(run_dir), claim);
  return claim;
}

void disown_snapshots(const fs::path& run_dir) {
  std::error_code absent;
  fs::remove(claim_file(run_dir), absent);
  fs::remove(snapshot_index_file(run_dir), absent);
}

fs::path snapshot_index_file(const fs::path& run_dir) { return run_dir / ".snapshots.index"; }

fs::path snapshots_home() {
  const char* given = std::getenv("ACTORPP_SNAPSHOT_DIR");
  return fs::path(given != nullptr && *given != 0 ? given : "/dev/shm") /
         fmt::format("actorpp-{}", geteuid());
}

void free_stale_snapshots() {
  if (!is_private(snapshots_home())) return;
  std::error_code error;
  for (const fs::path& folder :
       std::vector<fs::path>(fs::directory_iterator(snapshots_home(), error), {})) {
    const fs::path run_dir = fs::read_symlink(folder / run_link, error);
    if (error || folder.filename() == snapshot_folder_name(run_dir, snapshot_claim(run_dir)))
      continue;
    if (const auto lock = lock_snapshots(folder, LOCK_EX | LOCK_NB)) fs::remove_all(folder, error);
  }
}

}  // namespace actorpp
