#include "tests/emulator/fibers.hpp"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <memory>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

namespace emulator::fibers {
namespace {

// swapcontext makes a system call, so it only starts a fiber, and the compiler's own jumps do the
// rest. A fiber serves one block after another.
using Jump = std::array<void*, 5>;

[[gnu::noinline]] void jump_to(Jump& target) { __builtin_longjmp(target.data(), 1); }
void save_and_jump(Jump& target, Jump& from) {
  if (__builtin_setjmp(from.data()) == 0) jump_to(target);
}
void save_and_start(const ucontext_t& target, Jump& from) {
  if (__builtin_setjmp(from.data()) == 0) setcontext(&target);
}
// Through pointers, or the compiler would keep values in registers that these seem to leave alone.
auto* const volatile switch_to = save_and_jump;
auto* const volatile start = save_and_start;

struct Barrier {
  unsigned arrived = 0;
  uint64_t round = 0;
};

struct Fiber {
  static constexpr size_t stack_bytes = (size_t{32} << 10) + 64;  // and a line, to spread the cache
  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(stack_bytes);
  Jump resume{};
  uint3 thread{};
  unsigned index = 0;
  bool ended = false;
  const Barrier* awaited = nullptr;  // until its round is past `round`
  uint64_t round = 0;
};

struct Warp {
  Barrier barrier;
  Slot slots[2][32];  // of even and odd rounds, so that an exchange takes one barrier
};

struct Scheduler {
  const std::function<void()>* kernel = nullptr;
  Jump resume{};
  std::deque<Fiber> fibers;
  std::array<Warp, 32> warps;
  Barrier barrier;
  Fiber* current = nullptr;
  unsigned live = 0;
};
constinit thread_local Scheduler* scheduler __attribute__((tls_model("initial-exec"))) = nullptr;

void release_if_complete(Barrier& barrier, unsigned expected) {
  if (barrier.arrived > 0 && barrier.arrived >= expected) barrier = {0, barrier.round + 1};
}

void meet(Barrier& barrier, unsigned expected) {
  Fiber& self = *scheduler->current;
  self.awaited = &barrier;
  self.round = barrier.round;
  ++barrier.arrived;
  release_if_complete(barrier, expected);
  switch_to(scheduler->resume, self.resume);
}

void serve_blocks() {
  for (Fiber& self = *scheduler->current;;) {
    switch_to(scheduler->resume, self.resume);
    (*scheduler->kernel)();
    self.ended = true;
    release_if_complete(scheduler->barrier, --scheduler->live);  // as on a GPU
  }
}

void add_fiber() {
  scheduler->current = &scheduler->fibers.emplace_back();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {scheduler->current->stack.get(), 0, Fiber::stack_bytes};
  makecontext(&context, serve_blocks, 0);
  start(context, scheduler->resume);
}

/// A warp goes as far as it can before the next one moves, which is what a missing barrier allows.
bool advance_warp(std::span<Fiber* const> lanes) {
  bool moved = false;
  for (bool again = true; std::exchange(again, false); moved |= again) {
    for (Fiber* fiber : lanes) {
      if (fiber->ended || (fiber->awaited != nullptr && fiber->awaited->round == fiber->round)) {
        continue;
      }
      again = true;
      fiber->awaited = nullptr;
      scheduler->current = fiber;
      position.thread = fiber->thread;
      position.lane = fiber->index % 32;
      switch_to(fiber->resume, scheduler->resume);
    }
  }
  return moved;
}

void run_block(const std::vector<std::vector<Fiber*>>& warps, unsigned threads) {
  for (const auto& lanes : warps) {
    for (Fiber* fiber : lanes) fiber->ended = false;
  }
  for (scheduler->live = threads; scheduler->live > 0;) {
    bool moved = false;
    for (const auto& lanes : warps) moved |= advance_warp(lanes);
    if (!moved) throw std::runtime_error("the threads of a block wait for each other");
  }
}

std::vector<unsigned> in_order(unsigned count, Order order) {
  static thread_local std::mt19937 bits;  // NOLINT(bugprone-random-generator-seed): to repeat
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == Order::Backwards) std::ranges::reverse(indices);
  if (order == Order::Shuffled) std::ranges::shuffle(indices, bits);
  return indices;
}

uint3 coordinates(unsigned index, dim3 size) {
  return {index % size.x, index / size.x % size.y, index / size.x / size.y};
}

}  // namespace

void run(dim3 grid, dim3 block, Order order, const std::function<void()>& kernel) {
  if (scheduler == nullptr) scheduler = new Scheduler;  // a stream's thread never ends
  const unsigned threads = block.x * block.y * block.z;
  while (scheduler->fibers.size() < threads) add_fiber();
  scheduler->kernel = &kernel;
  position = {.block_size = block, .grid_size = grid};

  std::vector<std::vector<Fiber*>> warps;
  for (const unsigned warp : in_order((threads + 31) / 32, order)) {
    std::vector<Fiber*>& lanes = warps.emplace_back();
    for (const unsigned lane : in_order(std::min(32U, threads - 32 * warp), order)) {
      Fiber* fiber = lanes.emplace_back(&scheduler->fibers[32 * warp + lane]);
      fiber->index = 32 * warp + lane;
      fiber->thread = coordinates(fiber->index, block);
    }
  }
  for (const unsigned index : in_order(grid.x * grid.y * grid.z, order)) {
    position.block = coordinates(index, grid);
    run_block(warps, threads);
  }
}

void synchronize_block() { meet(scheduler->barrier, scheduler->live); }

const Slot* exchange(const void* value, size_t bytes) {
  Warp& warp = scheduler->warps[scheduler->current->index / 32];
  Slot* const slots = warp.slots[warp.barrier.round % 2];
  std::memcpy(&slots[position.lane], value, bytes);
  meet(warp.barrier, 32);
  return slots;
}

}  // namespace emulator::fibers
