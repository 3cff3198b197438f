#include "spec/buckets.hpp"
#include "spec/precision.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace actorpp {

namespace {

/// The longest runs that lie within one block of their whole matrix, wherever they are.
int64_t nf4_group_of(const std::vector<ParameterSpec>& parameters) {
  int64_t group = nf4_block;
  for (const ParameterSpec& parameter : parameters) {
    group = std::gcd(group, parameter.elements());
    if (!parameter.shard) continue;
    const auto& [dimension, runs] = *parameter.shard->runs.rbegin();
    const std::vector<int64_t>& whole = parameter.whole_shape();
    const int64_t stride = elements_of({whole.begin() + dimension + 1, whole.end()});
    if (dimension > 0) group = std::gcd(group, whole[dimension] * stride);
    for (const Range& run : runs) group = std::gcd(group, std::gcd(run.first, run.count) * stride);
  }
  return group;
}

}  // namespace

void BucketTable::add(int layer, ParameterRole role, ParameterSpec parameter,
                      const ShardedDimension* shard) {
  const Replication replication = shard == nullptr ? Replication::Full
                                  : shard->sharers ? Replication::KeyHead
                                                   : Replication::None;
  const bool tied = role == ParameterRole::Tied;
  const Treatment treatment = parameter.quantized     ? Treatment::Quantized
                              : parameter.frozen      ? Treatment::Frozen
                              : parameter.update.muon ? Treatment::ByMuon
                                                      : Treatment::Trained;
  BucketSpec& bucket = buckets_[{tied ? 0 : layer, role, replication, treatment}];
  if (bucket.layers.empty() || bucket.layers.back() != layer) bucket.layers.push_back(layer);
  if (replication == Replication::KeyHead) bucket.sharers = *shard->sharers;
  if (tied && !bucket.parameters.empty()) {
    bucket.parameters.front().aliases.push_back(parameter.name);
  } else {
    bucket.parameters.push_back(std::move(parameter));
  }
}

void BucketTable::move_into(ModelSpec& spec) {
  spec.buckets.clear();
  for (auto& [key, bucket] : buckets_) {
    const auto [first_layer, role, replication, treatment] = key;
    if (replication == Replication::None) bucket.sharers = {spec.tensor_index, 1};
    if (replication == Replication::Full) bucket.sharers = {0, spec.tensor_size};
    // Matrices first, so that a fused linear's weights are neighbours, and so are its biases.
    std::ranges::stable_partition(bucket.parameters,
                                  [](auto& one) { return one.shape.size() > 1; });
    for (ParameterSpec& parameter : bucket.parameters) {
      parameter.offset = bucket.elements;
      bucket.elements += parameter.elements();
    }
    using enum ParameterRole;
    if (role == Statistic || role == RouterBias) std::swap(bucket.parameters, bucket.buffers);
    if (role == RouterBias) {
      bucket.observed = BucketSpec::Observed::ExpertLoad;
      bucket.bias_step =
          spec.balance == Topology::Moe::Balance::Bias ? spec.balance_coefficient : 0;
    }
    bucket.of_experts = role == Expert || role == ExpertAdapter;
    bucket.trainable = !bucket.is_statistics() && treatment < Treatment::Frozen;
    if (treatment == Treatment::Quantized) bucket.nf4_group = nf4_group_of(bucket.parameters);
    for (const int layer : bucket.layers) {
      spec.layers[layer].buckets.push_back(static_cast<int>(spec.buckets.size()));
    }
    spec.buckets.push_back(std::move(bucket));
  }
}

}  // namespace actorpp
