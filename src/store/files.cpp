#include "store/files.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <new>
#include <random>
#include <system_error>
#include <utility>
#include <vector>

#include "base/retries.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view staging_suffix = ".partial";
constexpr std::string_view discarded_name = "deleting";

template <class Call>
auto read_or_throw(const fs::path& path, const Call& call) {
  const auto result = with_retries(path, "read", call);
  if (result >= 0) return result;
  const int reason = errno;
  if (reason == ENOENT || reason == ENOTDIR)
    refuse_path(path, "cannot read it: {}", system_message(reason));
  throw Unreadable(fmt::format("{}: cannot read it: {}", path.string(), system_message(reason)));
}

int open_to_read(const fs::path& path) {
  return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

/// A stale NFS handle never recovers, so a retry reopens the file.
ssize_t read_reopened(const fs::path& path, void* into, int64_t bytes, int64_t offset) {
  const int descriptor = open_to_read(path);
  if (descriptor < 0) return -1;
  const ssize_t count = TEMP_FAILURE_RETRY(pread(descriptor, into, bytes, offset));
  const int reason = errno;
  close(descriptor);
  errno = reason;
  return count;
}

/// Unlike remove_all, it continues past a file that it cannot delete. Returns the first error.
std::string remove_what_can_be(const fs::path& path) {
  std::string failure;
  std::error_code error;
  if (fs::is_directory(fs::symlink_status(path, error))) {
    for (const fs::path& entry : std::vector<fs::path>(fs::directory_iterator(path, error), {})) {
      const std::string inner = remove_what_can_be(entry);
      if (failure.empty()) failure = inner;
    }
  }
  fs::remove(path, error);
  return failure.empty() && error ? path.string() + ": " + error.message() : failure;
}

/// Where the old folder waits while it is replaced on a file system that cannot swap two.
fs::path replaced_path(const fs::path& folder) { return staging_path(staging_path(folder)); }

[[noreturn]] void fail_to(std::string_view verb, const fs::path& path, int reason) {
  const bool full = reason == ENOSPC || reason == EDQUOT || reason == EFBIG;
  throw RunError(fmt::format("cannot {} {}: {}. {}", verb, path.string(), system_message(reason),
                             full ? "Make room on that disk, and run again"
                                  : "Check that the folder can be written, and run again"));
}

int open_to_write(const fs::path& path, int flags, mode_t mode = 0666) {
  const int descriptor = with_retries(path, "write", [&] {
    return open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | flags, mode);
  });
  if (descriptor < 0) fail_to("write", path, errno);
  return descriptor;
}

/// A stale NFS handle never recovers, so a retry reopens the file, and checks that no data is lost.
void write_all(const fs::path& path, int& descriptor, std::string_view bytes) {
  const auto write_reopened = [&]() -> ssize_t {
    const off_t offset = lseek(descriptor, 0, SEEK_CUR);
    const int fresh = open(path.c_str(), O_CLOEXEC | fcntl(descriptor, F_GETFL));
    if (fresh < 0) return -1;
    // Closing reports an earlier write that the server has lost.
    const bool lost = close(std::exchange(descriptor, fresh)) != 0;
    if (lost || lseek(fresh, 0, SEEK_END) < offset) fail_to("write", path, ESTALE);
    lseek(fresh, offset, SEEK_SET);
    return write(fresh, bytes.data(), bytes.size());
  };
  while (!bytes.empty()) {
    ssize_t count = TEMP_FAILURE_RETRY(write(descriptor, bytes.data(), bytes.size()));
    if (count < 0 && may_pass()) count = with_retries(path, "write", write_reopened);
    if (count < 0) fail_to("write", path, errno);
    bytes.remove_prefix(count);
  }
}

fs::path parent_of(const fs::path& path) { return fs::absolute(path).parent_path(); }

}  // namespace

std::string system_message(int error_number) {
  return std::generic_category().message(error_number);
}

RunningDigest::RunningDigest() : state_(XXH3_createState(), XXH3_freeState) {
  if (!state_) throw std::bad_alloc();
  XXH3_64bits_reset(state_.get());
}

void RunningDigest::add(std::string_view bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
  bytes_ += std::ssize(bytes);
}

uint64_t RunningDigest::value() const { return XXH3_64bits_digest(state_.get()); }

FileDigest RunningDigest::result() const { return {bytes_, fmt::format("{:016x}", value())}; }

FileDigest digest_file(const fs::path& path) {
  RunningDigest digest;
  InputFile(path).for_each_block([&](std::string_view block) { digest.add(block); });
  return digest.result();
}

InputFile::InputFile(const fs::path& path)
    : path_(path), descriptor_(read_or_throw(path, [&] { return open_to_read(path); })) {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    refuse_path(path, "cannot read it: it is not a file");
  }
  size_ = status.st_size;
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(int64_t offset, void* into, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    char* rest = static_cast<char*>(into) + done;
    ssize_t count = pread(descriptor_, rest, bytes - done, offset + done);
    if (count < 0) {
      count = read_or_throw(
          path_, [&] { return read_reopened(path_, rest, bytes - done, offset + done); });
    }
    if (count == 0) refuse_path(path_, "cannot read it: it is cut off at byte {}", offset + done);
    done += count;
  }
}

std::string InputFile::read_string(int64_t offset, int64_t bytes) const {
  std::string content(bytes, '\0');
  read(offset, content.data(), bytes);
  return content;
}

void InputFile::for_each_block(const std::function<void(std::string_view)>& visit) const {
  std::vector<char> buffer(std::min(buffer_bytes, size_));
  for (int64_t offset = 0; offset < size_; offset += buffer_bytes) {
    const int64_t bytes = std::min(buffer_bytes, size_ - offset);
    read(offset, buffer.data(), bytes);
    visit({buffer.data(), static_cast<size_t>(bytes)});
  }
}

OutputFile::OutputFile(const fs::path& path, Medium medium, int64_t offset)
    : path_(path), medium_(medium) {
  if (medium == Medium::Memory) {
    descriptor_ = open_to_write(path, 0, 0600);
    lseek(descriptor_, offset, SEEK_SET);
    return;
  }
  make_folder(parent_of(path));
  descriptor_ = open_to_write(path, O_TRUNC);
}

OutputFile::~OutputFile() {
  if (descriptor_ < 0) return;
  close(descriptor_);
  unlink(path_.c_str());
}

void OutputFile::write(const void* data, int64_t bytes) {
  // In pieces, so that the checksum reads each while it is still in the cache.
  for (int64_t done = 0; done < bytes; done += buffer_bytes) {
    const std::string_view piece(static_cast<const char*>(data) + done,
                                 std::min(buffer_bytes, bytes - done));
    write_all(path_, descriptor_, piece);
    if (medium_ == Medium::Disk) digest_.add(piece);
  }
}

FileDigest OutputFile::finish() {
  const bool in_memory = medium_ == Medium::Memory;
  FileDigest digest = in_memory ? FileDigest{lseek(descriptor_, 0, SEEK_CUR)} : digest_.result();
  if (!in_memory && fsync(descriptor_) != 0) fail_to("write", path_, errno);
  if (close(std::exchange(descriptor_, -1)) != 0) fail_to("write", path_, errno);
  return digest;
}

LogFile::LogFile(const fs::path& path, bool appends)
    : path_(path), descriptor_(open_to_write(path, appends ? O_APPEND : O_TRUNC)) {}

LogFile::~LogFile() { close(descriptor_); }

void LogFile::write(std::string_view text, std::string_view ending) {
  write_all(path_, descriptor_, std::string(text).append(ending));
  if (!ending.empty()) lseek(descriptor_, -std::ssize(ending), SEEK_CUR);
}

bool is_foreign_file(const fs::path& path, std::string_view signature) {
  if (!fs::is_regular_file(path) || fs::is_empty(path)) return false;
  return read_start(path, 4096).value_or("").find(signature) == std::string::npos;
}

FileDigest write_file(const fs::path& path, std::string_view content) {
  OutputFile file(path);
  file.write(content.data(), std::ssize(content));
  return file.finish();
}

fs::path staging_path(const fs::path& path) {
  return path.parent_path() / fmt::format(".{}{}", path.filename().string(), staging_suffix);
}

fs::path private_staging_path(const fs::path& path) {
  return staging_path(fmt::format("{}.{}-{:08x}", path.string(), getpid(), std::random_device()()));
}

fs::path unused_path(const fs::path& path) {
  fs::path free = path;
  for (int number = 2; fs::exists(fs::symlink_status(free)); ++number) {
    free = fmt::format("{}-{}", path.string(), number);
  }
  return free;
}

bool is_nfs_remnant(const fs::path& path) { return path.filename().string().starts_with(".nfs"); }

bool is_staging_path(const fs::path& path) {
  const std::string name = path.filename().string();
  return name.starts_with('.') && name.ends_with(staging_suffix);
}

void make_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) fail_to("make the folder", folder, error.value());
}

void sync_folder(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) fail_to("write", folder, errno);
  const int reason = fsync(descriptor) == 0 ? 0 : errno;
  close(descriptor);
  // EINVAL: this file system has nothing to flush for a folder.
  if (reason != 0 && reason != EINVAL) fail_to("write", folder, reason);
}

void rename_durably(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) fail_to("write", to, errno);
  sync_folder(parent_of(to));
}

void publish_folder(const fs::path& folder, const Notify& notify) {
  const fs::path staged = staging_path(folder);
  sync_folder(staged);
  if (renameat2(AT_FDCWD, staged.c_str(), AT_FDCWD, folder.c_str(), RENAME_EXCHANGE) == 0) {
    sync_folder(parent_of(folder));
    return discard_folder(staged, notify);
  }
  // There is no old folder, or the file system cannot swap two: the old one still goes last.
  if (fs::exists(fs::symlink_status(folder))) rename_durably(folder, replaced_path(folder));
  rename_durably(staged, folder);
  discard_folder(replaced_path(folder), notify);
}

void abandon_staging(const fs::path& folder, const Notify& notify) {
  const fs::path replaced = replaced_path(folder);
  if (fs::exists(replaced) && !fs::exists(fs::symlink_status(folder))) {
    rename_durably(replaced, folder);
  }
  discard_folder(replaced, notify);
  discard_folder(staging_path(folder), notify);
}

void discard_folder(const fs::path& folder, const Notify& notify) {
  std::error_code error;
  if (!fs::exists(fs::symlink_status(folder, error))) return;
  const fs::path hidden = private_staging_path(parent_of(folder) / discarded_name);
  fs::rename(folder, hidden, error);
  const std::string failure = error && !is_staging_path(folder)
                                  ? folder.string() + ": " + error.message()
                                  : remove_what_can_be(error ? folder : hidden);
  if (!failure.empty() && notify) {
    notify(fmt::format("warning: cannot delete {}; the next start tries again", failure));
  }
}

void discard_leftovers(const fs::path& parent, const Notify& notify) {
  std::error_code absent;
  for (const fs::path& entry : std::vector<fs::path>(fs::directory_iterator(parent, absent), {})) {
    const bool discarded =
        entry.filename().string().starts_with(fmt::format(".{}.", discarded_name));
    if (discarded && is_staging_path(entry)) discard_folder(entry, notify);
  }
}

}  // namespace actorpp
