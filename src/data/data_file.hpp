#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

struct XXH3_state_s;

namespace actorpp::data {

/// An open file that any thread may read at any offset. It is never mapped, so a corpus does not
/// pile up in the process's memory. Throws InputError.
class DataFile {
 public:
  explicit DataFile(std::filesystem::path path);
  DataFile(const DataFile&) = delete;
  DataFile& operator=(const DataFile&) = delete;
  ~DataFile();

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return size_; }

  void read(int64_t offset, void* out, int64_t bytes) const;
  template <class Plain>
  Plain read(int64_t offset) const {
    Plain value{};
    read(offset, &value, sizeof value);
    return value;
  }

  /// Every block but the last is a multiple of 8 bytes.
  void for_each_block(const std::function<void(std::string_view)>& visit) const;

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
  int64_t size_ = 0;
};

/// A hash of bytes that arrive in pieces.
class Hash {
 public:
  Hash();
  void add(std::string_view bytes);
  void add(const DataFile& file);
  uint64_t value() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

template <class Plain>
std::string_view bytes_of(const Plain* first, size_t count = 1) {
  return {reinterpret_cast<const char*>(first), count * sizeof(Plain)};
}

std::string lower_case(std::string text);

}  // namespace actorpp::data
