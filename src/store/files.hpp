#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "actorpp/error.hpp"
#include "actorpp/events.hpp"

struct XXH3_state_s;

// Files that outlast a crash. A failure to read is an InputError, and a failure to write a
// RunError, as is a file system's fault that outlasts a few retries. Each names the path.
namespace actorpp {

/// A file exists but cannot be read. Its content may be intact, so this does not count as damage.
class Unreadable : public InputError {
 public:
  using InputError::InputError;
};

/// Throws an InputError "PATH: problem".
template <class... Arguments>
[[noreturn]] void refuse_path(const std::filesystem::path& path,
                              fmt::format_string<Arguments...> problem, Arguments&&... arguments) {
  throw InputError(path.string() + ": " +
                   fmt::format(problem, std::forward<Arguments>(arguments)...));
}

/// The most that a reader or writer holds beside the tensor itself.
inline constexpr int64_t buffer_bytes = 1 << 20;

std::string system_message(int error_number);

struct FileDigest {
  int64_t bytes = 0;
  std::string xxh3;  // the 64-bit checksum, as 16 hexadecimal digits
};

FileDigest digest_file(const std::filesystem::path& path);

class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return size_; }
  void read(int64_t offset, void* into, int64_t bytes) const;
  std::string read_string(int64_t offset, int64_t bytes) const;
  template <class Plain>
  Plain read(int64_t offset) const {
    Plain value{};
    read(offset, &value, sizeof value);
    return value;
  }
  /// Every block but the last has `buffer_bytes`.
  void for_each_block(const std::function<void(std::string_view)>& visit) const;

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
  int64_t size_ = 0;
};

class RunningDigest {
 public:
  RunningDigest();
  void add(std::string_view bytes);
  uint64_t value() const;
  FileDigest result() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
  int64_t bytes_ = 0;
};

/// A new file, in a folder that is made if need be. Unless finished it is removed, which gives a
/// full disk its space back.
class OutputFile {
 public:
  /// A file in memory is the user's alone, and has no checksum. It is overwritten in place, from
  /// `offset` on and perhaps not to its end, since new pages cost more than the copy.
  enum class Medium : uint8_t { Disk, Memory };

  explicit OutputFile(const std::filesystem::path& path, Medium medium = Medium::Disk,
                      int64_t offset = 0);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(const void* data, int64_t bytes);
  /// Returns once the content is on the disk.
  FileDigest finish();

 private:
  std::filesystem::path path_;
  Medium medium_;
  int descriptor_ = -1;
  RunningDigest digest_;
};

/// A log that a run writes as it goes. Unlike an OutputFile, it is kept after a failure.
class LogFile {
 public:
  LogFile(const std::filesystem::path& path, bool appends);
  LogFile(const LogFile&) = delete;
  LogFile& operator=(const LogFile&) = delete;
  ~LogFile();

  /// The next write replaces `ending`.
  void write(std::string_view text, std::string_view ending = {});

 private:
  std::filesystem::path path_;
  int descriptor_;
};

/// Whether `path` is a non-empty file without `signature` near its start, so another program's.
bool is_foreign_file(const std::filesystem::path& path, std::string_view signature);

FileDigest write_file(const std::filesystem::path& path, std::string_view content);

/// The hidden neighbour in which `path` is built.
std::filesystem::path staging_path(const std::filesystem::path& path);
/// A staging path that no other process uses.
std::filesystem::path private_staging_path(const std::filesystem::path& path);
bool is_staging_path(const std::filesystem::path& path);
/// `path`, or else the first free one of `path`-2, `path`-3 and so on.
std::filesystem::path unused_path(const std::filesystem::path& path);
/// NFS keeps a deleted file under such a name for as long as it is open.
bool is_nfs_remnant(const std::filesystem::path& path);

void make_folder(const std::filesystem::path& folder);
void sync_folder(const std::filesystem::path& folder);
void rename_durably(const std::filesystem::path& from, const std::filesystem::path& to);

/// Moves `staging_path(folder)` to `folder`, in place of what is there.
void publish_folder(const std::filesystem::path& folder, const Notify& notify = {});
/// Undoes a `publish_folder` that was prepared or begun, but not finished.
void abandon_staging(const std::filesystem::path& folder, const Notify& notify = {});
/// Deletes a folder such that a crash leaves all of it under its name, or none. What cannot be
/// deleted gives a warning, and waits for `discard_leftovers`.
void discard_folder(const std::filesystem::path& folder, const Notify& notify = {});
void discard_leftovers(const std::filesystem::path& parent, const Notify& notify = {});

}  // namespace actorpp
