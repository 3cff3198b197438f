#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

namespace actorpp::ops {

/// Makes CPU tensors reuse freed memory, so that a steady step has no page fault. It holds for the
/// whole process: the program calls it once, before it makes tensors or threads.
void use_pooled_cpu_allocator();

/// Best fit within large segments on huge pages. Free neighbours merge, so ragged sizes reuse each
/// other's memory. Any thread may allocate and release.
class BufferPool {
 public:
  BufferPool() = default;
  BufferPool(const BufferPool&) = delete;
  BufferPool& operator=(const BufferPool&) = delete;
  ~BufferPool();

  /// Aligned to 64 bytes; null if the system has no such memory.
  void* allocate(size_t bytes);
  void release(void* buffer);
  size_t mapped_bytes() const;

 private:
  char* take_best_fit(size_t bytes);
  void add_gap(char* start, size_t bytes);
  void remove_gap(char* start, size_t bytes);
  void merge_spares();
  void unmap_unused_segments();
  bool map_segment(size_t bytes);

  mutable std::mutex mutex_;
  std::map<char*, size_t> segments_;
  std::map<char*, size_t> gaps_;
  std::set<std::pair<size_t, char*>> gaps_by_size_;
  std::vector<std::vector<char*>> spares_;  // small freed blocks by size, which skip the search
  size_t spare_bytes_ = 0;
};

}  // namespace actorpp::ops
