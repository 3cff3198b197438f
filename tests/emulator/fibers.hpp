#pragma once

#include <vector_types.h>

#include <cstdint>
#include <functional>

// Runs a kernel's threads on one CPU thread. They are fibers, which switch only at barriers. Blocks
// run one after another, so a thread-local variable can stand for shared memory.
namespace emulator::fibers {

/// In which threads take their turns, and blocks too. A missing barrier shows in one or another.
enum class Order : uint8_t { Forwards, Backwards, Shuffled };

/// Throws if a block's threads wait for each other for ever, as when a lane skips a shuffle.
void run(dim3 grid, dim3 block, Order order, const std::function<void()>& kernel);

struct Position {
  uint3 thread;
  uint3 block;
  dim3 block_size;
  dim3 grid_size;
  unsigned lane;
};
/// Of the running fiber.
inline constinit thread_local Position position __attribute__((tls_model("initial-exec"))){};

void synchronize_block();

/// What a lane shows the rest of its warp.
struct alignas(8) Slot {
  char bytes[24];
};
/// Waits for all 32 lanes, and returns their slots, which last until this lane's next call.
const Slot* exchange(const void* value, size_t bytes);

}  // namespace emulator::fibers
