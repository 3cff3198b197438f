#include "data/data_file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <system_error>
#include <utility>

#include "actorpp/error.hpp"

namespace actorpp::data {
namespace {

constexpr int64_t block_bytes = 1 << 20;

[[noreturn]] void cannot_read(const std::filesystem::path& path, const std::string& cause) {
  throw InputError(fmt::format("{}: cannot be read: {}", path.string(), cause));
}

}  // namespace

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
DataFile::DataFile(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) cannot_read(path_, std::generic_category().message(errno));
  struct stat status{};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    cannot_read(path_, "it is a folder, pipe or device; name a file, or a list of files");
  }
  size_ = status.st_size;
}

DataFile::~DataFile() { close(descriptor_); }

void DataFile::read(int64_t offset, void* out, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t got =
        pread(descriptor_, static_cast<char*>(out) + done, bytes - done, offset + done);
    if (got == 0) cannot_read(path_, "it became shorter while in use");
    if (got < 0 && errno != EINTR) cannot_read(path_, std::generic_category().message(errno));
    done += std::max<ssize_t>(got, 0);
  }
}

void DataFile::for_each_block(const std::function<void(std::string_view)>& visit) const {
  std::string block;
  for (int64_t offset = 0; offset < size_; offset += block_bytes) {
    block.resize(std::min(block_bytes, size_ - offset));
    read(offset, block.data(), std::ssize(block));
    visit(block);
  }
}

Hash::Hash() : state_(XXH3_createState(), XXH3_freeState) { XXH3_64bits_reset(state_.get()); }

void Hash::add(std::string_view bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
}

void Hash::add(const DataFile& file) {
  file.for_each_block([&](std::string_view block) { add(block); });
}

uint64_t Hash::value() const { return XXH3_64bits_digest(state_.get()); }

std::string lower_case(std::string text) {
  for (char& letter : text) letter = std::tolower(static_cast<unsigned char>(letter));
  return text;
}

}  // namespace actorpp::data
