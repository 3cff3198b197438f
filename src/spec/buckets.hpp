#pragma once

#include <map>
#include <optional>
#include <tuple>

#include "spec/model_spec.hpp"
#include "spec/sharding.hpp"

namespace actorpp {

/// A layer's buckets come in this order. A tied weight has one bucket for all its layers.
enum class ParameterRole { Tied, Adapter, Weight, Statistic, ExpertAdapter, Expert, RouterBias };

/// Sorts parameters into buckets by layer, role, replication over the tensor workers, and by how
/// they are stored and updated.
class BucketTable {
 public:
  /// A tied weight that has been added before only gains a layer and an alias.
  /// `shard` is its part along the dimension that the tensor workers divide, if they do.
  void add(int layer, ParameterRole role, ParameterSpec parameter, const ShardedDimension* shard);
  void move_into(ModelSpec& spec);

 private:
  enum class Replication { None, KeyHead, Full };

  enum class Treatment { Trained, ByMuon, Frozen, Quantized };

  std::map<std::tuple<int, ParameterRole, Replication, Treatment>, BucketSpec> buckets_;
};

}  // namespace actorpp
