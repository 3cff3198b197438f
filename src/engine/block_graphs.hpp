#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "actorpp/schedule.hpp"
#include "actorpp/values.hpp"
#include "device/graph_pool.hpp"

namespace actorpp {

/// Replays each block's F, B and W of each microbatch as a CUDA graph while shapes stay the same.
///
/// One step captures them all into one pool, and frees each tensor when an eager step would. Later
/// steps replay them in that order. From the first forward whose shapes differ, the step's forwards
/// and their backwards are eager. Leaving those graphs out is safe, as they only share memory.
class BlockGraphs {
 public:
  explicit BlockGraphs(std::unique_ptr<GraphPool> pool) : pool_(std::move(pool)) {}

  /// Whether enough eager steps in a row have had the same shapes. Answer with `capture_step` or
  /// `postpone`; either doubles how many are enough, so that ragged data is seldom captured.
  bool steady() const { return phase_ == Phase::Eager && steady_steps_ >= steps_to_wait_; }
  /// A block keeps what it derives from a shape for its next microbatch. If shapes alternated, a
  /// backward could read that from a forward which is left out.
  bool has_one_shape_a_block() const;
  const GraphPool& pool() const { return *pool_; }
  void capture_step();
  void postpone();
  bool capturing() const { return phase_ == Phase::Capture; }

  /// Takes `values` through a block as `eager` does. Afterwards they may be in the pool.
  void run(int layer, const Action& action, Values& values, const GraphPool::Work& eager);
  /// Whether `run` would replay this backward.
  bool replays(int layer, const Action& action) const;
  /// Copies `values` out of the pool. Call it before anything but `run` reads them.
  void copy_out(Values& values);

  /// Call these two once the stream has ended the step's work.
  void end_step();
  void clear();

 private:
  enum class Phase : uint8_t { Eager, Capture, Replay };
  using Key = std::tuple<int, int, ActionKind>;  // the layer, the microbatch and which pass

  struct Forward {
    int layer = 0;
    int microbatch = 0;
    std::string shapes;
    bool operator==(const Forward&) const = default;
  };
  /// Its tensors own no memory, and are undefined for values on the host.
  struct Graph {
    Values inputs;
    Values outputs;
    GraphPool::Work replay;
  };

  void note(Forward forward);
  void capture(const Key& key, Values& values, const GraphPool::Work& eager);
  void replay(const Graph& graph, Values& values);

  std::unique_ptr<GraphPool> pool_;
  std::map<Key, Graph> graphs_;
  Phase phase_ = Phase::Eager;
  std::vector<Forward> expected_;  // those of the graphs, or else of the step before
  int64_t steady_steps_ = 0;
  int64_t steps_to_wait_ = 2;
  bool last_step_differed_ = false;

  // Of the step that is under way.
  std::vector<Forward> forwards_;
  bool differs_ = false;
  std::set<std::pair<int, int>> replayed_;  // the layers and microbatches of forwards
  bool in_pool_ = false;                    // the values that `run` returned last
};

}  // namespace actorpp
