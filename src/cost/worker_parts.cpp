#include "cost/worker_parts.hpp"

#include <algorithm>
#include <utility>

#include "spec/architecture.hpp"
#include "spec/parts.hpp"

namespace actorpp {
namespace {

bool same_sizes(const ModelSpec& one, const ModelSpec& other) {
  const auto size = [](const BucketSpec& bucket) {
    return std::pair(bucket.elements, bucket.sharers.count);
  };
  return std::ranges::equal(one.layers, other.layers, {}, &LayerSpec::load, &LayerSpec::load) &&
         std::ranges::equal(one.buckets, other.buckets, {}, size, size);
}

double forward_flops(const ModelSpec& part) {
  double flops = 0;
  for (const LayerSpec& layer : part.layers) flops += layer.load.forward_flops;
  return flops;
}

}  // namespace

WorkerParts::WorkerParts(const ModelSpec& whole, const Topology::Parallel& parallel) {
  std::vector<ModelSpec> parts;
  for (int index = 0; index < parallel.tensor; ++index) {
    ModelSpec part = tensor_part(whole, index, parallel.tensor, 0, parallel.expert);
    const auto same = std::ranges::find_if(
        parts, [&](const ModelSpec& other) { return same_sizes(part, other); });
    indices_.push_back(static_cast<int>(same - parts.begin()));
    if (same == parts.end()) parts.push_back(std::move(part));
  }
  busiest_ = static_cast<int>(std::ranges::max_element(parts, {}, forward_flops) - parts.begin());
  distinct_ = std::make_shared<const std::vector<ModelSpec>>(std::move(parts));
  if (parallel.sequence_mode != Topology::SequenceMode::None) *this = with_rows(parallel);
}

WorkerParts WorkerParts::with_rows(const Topology::Parallel& parallel) const {
  std::vector<ModelSpec> parts = distinct();
  for (ModelSpec& part : parts) {
    if (part.architecture) divide_loads(part, parallel);
  }
  WorkerParts divided = *this;
  divided.distinct_ = std::make_shared<const std::vector<ModelSpec>>(std::move(parts));
  return divided;
}

}  // namespace actorpp
