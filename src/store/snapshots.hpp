#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "protocol/messages.hpp"

// Copies of a run's state in a host's shared memory, where they outlive its ranks. A part is a file
// as in a checkpoint, and counts once its record is beside it.
namespace actorpp {

struct SnapshotRecord {
  protocol::Progress progress;
  std::string receipt;
};
inline auto fields(SnapshotRecord& record) { return std::tie(record.progress, record.receipt); }

/// One run's snapshots on this host. Its ranks there may all use it at once. Throws RunError.
class SnapshotFolder {
 public:
  /// Makes the folder for `claim` if need be, and keeps other runs from freeing it while it lives.
  SnapshotFolder(const std::filesystem::path& run_dir, const std::string& claim);

  const std::filesystem::path& path() const { return path_; }
  std::vector<protocol::SnapshotPart> parts() const;
  bool has(const protocol::SnapshotPart& part) const;
  std::filesystem::path file_of(const protocol::SnapshotPart& part) const;
  /// A SnapshotRecord's bytes.
  std::string record_of(const protocol::SnapshotPart& part) const;

  /// Before `part` is written. It takes over the pages of the worker's part of any step but
  /// `kept_step`, and frees the other such parts that nobody will take over.
  void make_room(const protocol::SnapshotPart& part, int64_t kept_step) const;
  /// Calls `writer` with the part's file. If that fails, as in a full folder, the file is freed.
  void write(const protocol::SnapshotPart& part,
             const std::function<void(const std::filesystem::path&)>& writer) const;
  /// Once its file has those `bytes`.
  void publish(const protocol::SnapshotPart& part, int64_t bytes, const std::string& record) const;
  void remove() const;

 private:
  std::filesystem::path path_;
  std::shared_ptr<void> lock_;
};

/// A run's folder claims its snapshots with a text that no other run has. Empty if it has none.
std::string snapshot_claim(const std::filesystem::path& run_dir);
/// Writes a new claim, which starts with `identity`, and returns it.
std::string claim_snapshots(const std::filesystem::path& run_dir, const std::string& identity);
/// Leaves the run's snapshots stale, on every host.
void disown_snapshots(const std::filesystem::path& run_dir);
/// Where the ranks of a run that resumes from a snapshot read its index.
std::filesystem::path snapshot_index_file(const std::filesystem::path& run_dir);

/// The folder of all of this user's snapshots on this host.
std::filesystem::path snapshots_home();
/// Frees those there that no run's folder claims, and no live rank uses.
void free_stale_snapshots();

}  // namespace actorpp
