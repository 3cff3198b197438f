#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/range.hpp"

// Which part of a checkpoint has which elements, so that a worker opens only those that it needs.
// docs/checkpoints.md has the file's format.
namespace actorpp {

struct PartLocation {
  int32_t part = 0;
  int32_t rank = 0;  // for a snapshot, one whose host has it
  auto operator<=>(const PartLocation&) const = default;
};

class SliceIndexWriter {
 public:
  /// `elements` span one slice of the flat tensor `key`.
  void add(std::string_view key, Range elements, PartLocation location);
  std::string bytes() const;

 private:
  friend class SliceIndex;
  struct Entry {
    int64_t first = 0;
    int64_t end = 0;
    int64_t reach = 0;  // the highest end up to here, which makes the entries searchable
    PartLocation location;
  };

  std::map<uint64_t, std::vector<Entry>> entries_;  // by the key's hash
};

/// Holds a few bytes for each key, and searches the entries on the disk. Throws InputError.
class SliceIndex {
 public:
  explicit SliceIndex(std::filesystem::path file);

  bool has(std::string_view key) const;
  /// The parts that may have some of those elements, each once.
  std::vector<PartLocation> find(std::string_view key, Range elements) const;

 private:
  std::filesystem::path file_;
  std::map<uint64_t, Range> entries_;  // by the key's hash
};

}  // namespace actorpp
