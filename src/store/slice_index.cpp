#include "store/slice_index.hpp"

#include <xxhash.h>

#include <algorithm>
#include <set>

#include "base/bytes.hpp"
#include "store/files.hpp"

namespace actorpp {
namespace {

struct IndexedKey {
  uint64_t hash = 0;
  int64_t entries = 0;
};

uint64_t key_hash(std::string_view key) { return XXH3_64bits(key.data(), key.size()); }

}  // namespace

void SliceIndexWriter::add(std::string_view key, Range elements, PartLocation location) {
  entries_[key_hash(key)].push_back({elements.first, elements.first + elements.count, 0, location});
}

std::string SliceIndexWriter::bytes() const {
  std::string keys = to_bytes(std::ssize(entries_));
  std::string rest;
  for (auto [hash, entries] : entries_) {
    write_bytes(keys, IndexedKey{hash, std::ssize(entries)});
    std::ranges::stable_sort(entries, {}, &Entry::first);
    for (int64_t reach = 0; Entry& entry : entries) {
      entry.reach = reach = std::max(reach, entry.end);
      write_bytes(rest, entry);
    }
  }
  return keys + rest;
}

SliceIndex::SliceIndex(std::filesystem::path file) : file_(std::move(file)) {
  const InputFile input(file_);
  const auto count = input.read<int64_t>(0);
  if (count < 0 || count > input.size()) refuse_path(file_, "not an index of slices");
  const std::string keys = input.read_string(sizeof count, count * int64_t{sizeof(IndexedKey)});
  int64_t first = int64_t{sizeof count} + std::ssize(keys);  // a byte
  for (std::string_view rest = keys; !rest.empty();) {
    const auto key = read_bytes<IndexedKey>(rest);
    entries_[key.hash] = {first, key.entries};
    first += key.entries * int64_t{sizeof(SliceIndexWriter::Entry)};
  }
}

bool SliceIndex::has(std::string_view key) const { return entries_.contains(key_hash(key)); }

std::vector<PartLocation> SliceIndex::find(std::string_view key, Range elements) const {
  using Entry = SliceIndexWriter::Entry;
  const InputFile input(file_);
  const Range stored = entries_.at(key_hash(key));
  const auto entry = [&](int index) {
    return input.read<Entry>(stored.first + index * int64_t{sizeof(Entry)});
  };
  int first = 0;
  for (auto end = static_cast<int>(stored.count); first < end;) {
    const int middle = first + (end - first) / 2;
    entry(middle).reach > elements.first ? end = middle : first = middle + 1;
  }
  std::set<PartLocation> parts;
  for (; first < stored.count; ++first) {
    const Entry found = entry(first);
    if (found.first >= elements.first + elements.count) break;
    if (found.end > elements.first) parts.insert(found.location);
  }
  return {parts.begin(), parts.end()};
}

}  // namespace actorpp
