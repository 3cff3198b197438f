#include "ops/buffer_pool.hpp"

#include <sys/resource.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <random>
#include <string>
#include <thread>

#include "tests/support/tensor_test.hpp"

namespace actorpp::ops {
namespace {

constexpr size_t megabyte = size_t{1} << 20;

int64_t page_faults() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_minflt;
}

TEST_CASE("a repeated step reuses the pool's pages") {
  BufferPool pool;
  const auto step = [&] {
    std::vector<void*> buffers;
    for (const size_t bytes : {size_t{100}, 40 * megabyte, size_t{70'000}, 30 * megabyte}) {
      buffers.push_back(std::memset(pool.allocate(bytes), 1, bytes));
    }
    for (void* buffer : buffers) pool.release(buffer);
  };
  step();
  step();
  const int64_t before = page_faults();
  step();
  // Fresh memory would take 35 faults even on huge pages; the pool's own bookkeeping may take few.
  CHECK(page_faults() - before < 10);
}

TEST_CASE("ragged sizes do not make the pool grow") {
  BufferPool pool;
  std::mt19937 random(1);
  std::deque<void*> live;
  for (int turn = 0; turn < 20'000; ++turn) {
    live.push_back(pool.allocate(random() % (turn % 2 == 0 ? 100'000 : 4 * megabyte)));
    if (live.size() > 20) {
      pool.release(live.front());
      live.pop_front();
    }
  }
  CHECK(pool.mapped_bytes() <= 64 * megabyte);

  for (size_t bytes = 100 * megabyte; bytes <= 200 * megabyte; bytes += 10 * megabyte)
    pool.release(pool.allocate(bytes));
  CHECK(pool.mapped_bytes() < 300 * megabyte);
  CHECK(pool.allocate(size_t{1} << 60) == nullptr);
}

TEST_CASE("threads get aligned buffers that never overlap") {
  BufferPool pool;
  std::atomic<int> faults = 0;
  const auto work = [&](char mark) {
    std::mt19937 random(mark);
    std::deque<std::string_view> live;
    for (int turn = 0; turn < 300; ++turn) {
      const size_t bytes = 1 + random() % (turn % 4 == 0 ? 300'000 : 500);
      void* buffer = std::memset(pool.allocate(bytes), mark, bytes);
      faults += reinterpret_cast<uintptr_t>(buffer) % 64 != 0;
      live.emplace_back(static_cast<char*>(buffer), bytes);
      if (live.size() < 10) continue;
      faults += live.front() != std::string(live.front().size(), mark);
      pool.release(const_cast<char*>(live.front().data()));
      live.pop_front();
    }
  };
  {
    const std::jthread threads[] = {std::jthread(work, 'a'), std::jthread(work, 'b'),
                                    std::jthread(work, 'c')};
  }
  CHECK(faults == 0);
}

}  // namespace
}  // namespace actorpp::ops
