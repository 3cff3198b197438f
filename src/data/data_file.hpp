#pragma once

#include <memory>
#include <optional>

#include "data/origin.hpp"
#include "data/python.hpp"
#include "data/sources.hpp"
#include "store/files.hpp"

namespace actorpp::data {

/// An input as text or as JSON records. One that is compressed, a table or a dataset is unpacked
/// into the cache when its content is first needed, and removed from there with this object.
/// Throws InputError.
class DataFile {
 public:
  /// `reader` is started if need be, and may serve many files.
  DataFile(Input input, std::unique_ptr<Python>& reader, Notify notify);
  DataFile(const DataFile&) = delete;
  DataFile& operator=(const DataFile&) = delete;
  ~DataFile();

  const Origin& origin() const { return origin_; }
  bool is_plain() const { return !origin_.has_rows && input_.compression.empty(); }

  /// Changes with the content.
  std::string digest() const;
  const InputFile& content();

 private:
  void unpack();

  Input input_;
  std::unique_ptr<Python>& reader_;
  Notify notify_;
  Origin origin_;
  std::filesystem::path unpacked_;
  std::optional<InputFile> content_;
};

}  // namespace actorpp::data
