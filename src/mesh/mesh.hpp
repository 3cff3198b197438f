#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "base/computed_list.hpp"

namespace actorpp {

/// From the slowest in the workers' numbering to the fastest.
/// Replicas are Replicate x Shard x Expert, and Replicate is 1 but for hybrid sharding (HSDP).
enum class Axis : uint8_t { Pipeline, Replicate, Shard, Expert, Context, Tensor };

struct Axes {
  constexpr Axes(Axis axis) : bits(1U << static_cast<int>(axis)) {}
  constexpr Axes(std::initializer_list<Axis> axes) {
    for (const Axis axis : axes) bits |= Axes(axis).bits;
  }
  constexpr bool has(size_t axis) const { return (bits >> axis & 1) != 0; }

  unsigned bits = 0;
};

inline constexpr Axes replica_axes = {Axis::Replicate, Axis::Shard, Axis::Expert};
/// The workers that hold the same parameters, apart from experts.
inline constexpr Axes data_parallel_axes = {Axis::Replicate, Axis::Shard, Axis::Expert,
                                            Axis::Context};
/// Those of them that ZeRO shards the parameters over.
inline constexpr Axes shard_axes = {Axis::Shard, Axis::Expert, Axis::Context};
/// The same two for experts.
inline constexpr Axes expert_data_parallel_axes = {Axis::Replicate, Axis::Shard, Axis::Context};
inline constexpr Axes expert_shard_axes = {Axis::Shard, Axis::Context};

/// The workers as a grid, like PyTorch's DeviceMesh. A group is computed from strides, so nothing
/// here grows with the job.
struct Mesh {
  std::array<int, 6> sizes;  // by axis

  constexpr int size(Axes axes) const {
    int product = 1;
    for (size_t axis = 0; axis < sizes.size(); ++axis) product *= axes.has(axis) ? sizes[axis] : 1;
    return product;
  }

  /// A worker's rank in its group over `axes`.
  constexpr int index(int worker, Axes axes) const {
    int index = 0;
    int scale = 1;
    for (size_t axis = sizes.size(); axis-- > 0 && worker > 0; worker /= sizes[axis]) {
      if (!axes.has(axis)) continue;
      index += worker % sizes[axis] * scale;
      scale *= sizes[axis];
    }
    return index;
  }

  /// The worker that has rank `index` in `worker`'s group over `axes`.
  constexpr int peer(int worker, Axes axes, int index) const {
    int stride = 1;
    for (size_t axis = sizes.size(); axis-- > 0; stride *= sizes[axis]) {
      if (!axes.has(axis)) continue;
      worker += (index % sizes[axis] - worker / stride % sizes[axis]) * stride;
      index /= sizes[axis];
    }
    return worker;
  }

  /// The workers that differ from `worker` only on `axes`, ascending.
  ComputedList<int> group(int worker, Axes axes) const {
    return ComputedList<int>(size(axes), [*this, worker, axes](int64_t index) {
      return peer(worker, axes, static_cast<int>(index));
    });
  }
};

}  // namespace actorpp
