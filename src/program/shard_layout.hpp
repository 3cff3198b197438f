#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <vector>

#include "actorpp/topology.hpp"
#include "base/range.hpp"
#include "program/placement.hpp"

namespace actorpp {

/// Elements of a bucket that are gathered and reduced together.
struct FsdpUnit {
  int bucket = 0;
  int index = 0;
  auto operator<=>(const FsdpUnit&) const = default;
};

/// How one worker keeps one bucket. The default is whole, and on its device.
struct ShardLayout {
  int zero = 0;
  int size = 1;   // of the data-parallel group that it is sharded over
  int index = 0;  // this worker's there
  Topology::Offload offload;
  /// The FSDP units: the bucket, or else `row_units` runs of the rows of a matrix over the
  /// vocabulary and then any rest. None without ZeRO or offload.
  std::vector<Range> units;
  int row_units = 0;

  /// Within the bucket.
  Range shard(int unit, int of_index) const {
    const Range shard = split_range(units[unit].count, of_index, size);
    return {units[unit].first + shard.first, shard.count};
  }
  int unit_count() const { return static_cast<int>(units.size()); }
  /// Without ZeRO a gradient is reduced whole, as unit 0.
  int gradient_units() const { return zero > 0 ? unit_count() : 1; }
  /// Whether the weights are whole on the device only while a layer runs.
  bool reshards_weights() const { return zero == 3 || offload.parameters > 0; }
  bool shards_gradient() const { return zero >= 2; }
};

/// The part of a reduced gradient that one worker adds to the norm.
struct NormShard {
  FsdpUnit unit;
  int contributor = 0;  // it is `split_range` of the worker's shard of the unit by these two
  int contributors = 1;
  int first_sharer = 0;  // with the bucket, these two order the norm's sum
  int number = 0;
};

/// By layer, whether ZeRO 3 shards the buckets that it is the first to use. The others stay whole,
/// as in ZeRO 2. Whole layers come as near to `share` of the parameters as they can, and the blocks
/// among them are spread evenly, so that every stage saves alike.
std::vector<bool> layers_with_sharded_weights(const ModelSpec& model, double share);

/// The gradients, each of a block's size, that a worker has whole at once under ZeRO 2 and 3. With
/// one, a reduce-scatter overlaps only the next layer's B. That hides it in a small group, whose
/// links are short; a larger group takes a second buffer, to overlap W as well.
inline int gradient_buffers(int shards) { return shards <= 4 ? 1 : 2; }

/// The most workers that divide the saving of a shard that they all have. Each of them reads all
/// of those parts to resume.
inline constexpr int most_savers = 8;

/// `split_range` of a worker's shards by these two is what it saves.
struct SavedShare {
  int index = 0;
  int savers = 1;
};

/// What ZeRO and offload make of a worker's buckets. No stage boundary changes any of it.
class Sharding {
 public:
  Sharding(const Placement& placement, int worker, Topology::Offload offload = {});

  const ShardLayout& of(int bucket) const { return layouts_.empty() ? whole_ : layouts_[bucket]; }
  int64_t elements(FsdpUnit unit) const { return of(unit.bucket).units[unit.index].count; }
  int worker() const { return worker_; }

  /// How many elements may be on their way while a layer works on its own.
  int64_t weight_budget() const { return weight_budget_; }
  int64_t gradient_budget() const { return gradient_budget_; }

  /// The gradient contributors to this worker's shard of `bucket`: each layer that uses it, on each
  /// worker that has it. They are numbered by use, then data-parallel index, then sharer, so that
  /// no stage boundary changes the order of a sum.
  int contributors(const Placement& placement, int bucket) const;
  ComputedList<int> contributor_workers(const Placement& placement, int bucket) const;
  int contributor_index(const Placement& placement, int bucket, int layer) const;

  /// Over all workers, each element of `bucket` is in one share. Where many have the same shard,
  /// up to `most` of them take it, and successive buckets go to different ones.
  std::optional<SavedShare> saved_share(const Placement& placement, int bucket,
                                        int most = most_savers) const;

  /// Over all workers, each trained element is in one.
  std::vector<NormShard> norm_shards(const Placement& placement) const;

 private:
  int worker_;
  int64_t weight_budget_ = 0;
  int64_t gradient_budget_ = 0;
  ShardLayout whole_;
  std::vector<ShardLayout> layouts_;  // by bucket; none if all are whole
};

}  // namespace actorpp
