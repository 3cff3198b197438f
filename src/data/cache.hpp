#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "actorpp/events.hpp"
#include "data/part.hpp"
#include "store/files.hpp"

namespace actorpp::data {

/// Where the entry for `key` is or would be: under $ACTORPP_CACHE, or else the user's cache folder.
std::filesystem::path cache_path(uint64_t key, std::string_view extension);

/// Turns a failure of `write` into an InputError: training has not begun, and a setting cures it.
void write_to_cache(const std::function<void()>& write);

/// A file that appears at `destination` whole, or not at all. Jobs that write the same one at once
/// each use their own draft. Throws InputError.
class Draft {
 public:
  explicit Draft(std::filesystem::path destination);

  const std::filesystem::path& destination() const { return destination_; }
  int64_t size() const { return size_; }

  void append(std::string_view bytes);
  void append(Draft& other);
  void publish();

 private:
  void flush();

  std::filesystem::path destination_;
  std::filesystem::path path_;
  std::optional<OutputFile> file_;
  std::string pending_;
  int64_t size_ = 0;
};

/// What `compute` finds by reading all of `files`. The cache keeps it for as long as their sizes
/// and times stay the same, so that a start does not read a corpus again. `what` names the rules.
std::string remembered(const std::vector<std::filesystem::path>& files, std::string_view what,
                       const Notify& notify, const std::function<std::string()>& compute);

/// A file's XXH3, remembered so.
std::string remembered_digest(const std::filesystem::path& file, const Notify& notify);

/// The same for a part, which is made again if its file is gone.
Part remembered_part(const std::vector<std::filesystem::path>& files, std::string_view what,
                     const Notify& notify, const std::function<Part()>& compute);

/// The token file for `key`. `convert` is called only if the cache has no whole one.
Part cached_part(uint64_t key, const std::function<Contents(Draft&)>& convert);
/// What the conversion of a file of records wrote after the index.
std::string read_summary(const Part& part);

}  // namespace actorpp::data
