#include "program/shard_layout.hpp"

#include <algorithm>
#include <numeric>

namespace actorpp {
namespace {

constexpr int64_t max_row_units = 64;

int64_t largest_block(const ModelSpec& model, bool only_trained, int expert = 1,
                      bool stored = true) {
  int64_t largest = 1;
  for (const LayerSpec& layer : model.layers) {
    if (layer.kind != LayerKind::Block) continue;
    int64_t elements = 0;
    for (const int index : layer.buckets) {
      const BucketSpec& bucket = model.buckets[index];
      if (bucket.is_statistics() || (only_trained && !bucket.trainable)) continue;
      elements +=
          (stored ? bucket.stored_elements() : bucket.elements) / (bucket.of_experts ? expert : 1);
    }
    largest = std::max(largest, elements);
  }
  return largest;
}

bool starts_with_vocabulary(const ModelSpec& model, const BucketSpec& bucket) {
  // transformers' own layers read a table whole.
  if (bucket.parameters.empty() || model.transformers) return false;
  const ParameterSpec& first = bucket.parameters.front();
  return model.layers[bucket.layers.front()].kind != LayerKind::Block && !first.adapter &&
         first.shape.size() == 2 && first.whole_shape().front() == model.vocab_size;
}

// At most one in a layer, so that the program knows the order in which the layer needs units.
bool goes_by_rows(const ModelSpec& model, int bucket) {
  for (const int layer : model.buckets[bucket].layers) {
    for (const int other : model.layers[layer].buckets) {
      if (other < bucket && starts_with_vocabulary(model, model.buckets[other])) return false;
    }
  }
  return starts_with_vocabulary(model, model.buckets[bucket]);
}

void split_into_units(ShardLayout& layout, const ModelSpec& model, int bucket,
                      int64_t unit_elements) {
  const BucketSpec& spec = model.buckets[bucket];
  int64_t end = 0;
  if (goes_by_rows(model, bucket) && spec.parameters.front().elements() > unit_elements) {
    const std::vector<int64_t>& shape = spec.parameters.front().shape;
    end = shape[0] * shape[1];
    layout.row_units = static_cast<int>(
        std::min({max_row_units, shape[0], (end + unit_elements - 1) / unit_elements}));
    for (int unit = 0; unit < layout.row_units; ++unit) {
      const Range rows = split_range(shape[0], unit, layout.row_units);
      layout.units.push_back({rows.first * shape[1], rows.count * shape[1]});
    }
  }
  const int64_t all = spec.stored_elements();
  if (end == 0 || end < all) layout.units.push_back({end, all - end});
}

/// Those on which workers hold the same values of `bucket`, but for the tensor axis.
Axes holder_axes(const Placement& placement, int bucket) {
  return placement.divides_experts(bucket) ? expert_data_parallel_axes : data_parallel_axes;
}

}  // namespace

std::vector<bool> layers_with_sharded_weights(const ModelSpec& model, double share) {
  std::vector<bool> sharded(model.layers.size(), share > 0);
  if (share == 0 || share == 1) return sharded;
  // Of the whole model, because the tensor workers must choose alike.
  std::vector<double> sizes(model.layers.size());
  for (const BucketSpec& bucket : model.buckets) {
    for (const ParameterSpec& parameter : bucket.parameters) {
      sizes[bucket.layers.front()] += static_cast<double>(elements_of(parameter.whole_shape()));
    }
  }
  double undecided = std::accumulate(sizes.begin(), sizes.end(), 0.0);
  double wanted = share * undecided;
  // The large layers over the vocabulary come first, so that the blocks make up for their error.
  for (const bool blocks : {false, true}) {
    const double rate = undecided > 0 ? wanted / undecided : 0;
    double owed = 0;
    for (size_t layer = 0; layer < sizes.size(); ++layer) {
      if ((model.layers[layer].kind == LayerKind::Block) != blocks) continue;
      owed += rate * sizes[layer];
      undecided -= sizes[layer];
      sharded[layer] = owed >= sizes[layer] / 2;
      if (!sharded[layer]) continue;
      owed -= sizes[layer];
      wanted -= sizes[layer];
    }
  }
  return sharded;
}

Sharding::Sharding(const Placement& placement, int worker, Topology::Offload offload)
    : worker_(worker) {
  const Layout& layout = placement.layout();
  const bool shards = layout.zero > 0 && layout.shards() > 1;
  if (!shards && offload.optimizer == 0 && offload.parameters == 0) return;

  const ModelSpec& model = placement.part_of(worker);
  weight_budget_ = layout.prefetch * largest_block(model, false);
  gradient_budget_ = (gradient_buffers(layout.shards()) - 1) * largest_block(model, true);
  const std::vector<bool> sharded = layers_with_sharded_weights(model, layout.zero_parameters);
  // From the whole model, because the sharers of a bucket must split it alike.
  const int64_t unit_elements =
      (largest_block(placement.model(), false, layout.expert, /*stored=*/false) + layout.tensor -
       1) /
      layout.tensor;
  layouts_.resize(model.buckets.size());
  for (int bucket = 0; bucket < std::ssize(layouts_); ++bucket) {
    if (model.buckets[bucket].is_statistics()) continue;
    ShardLayout& each = layouts_[bucket];
    const Axes axes = placement.divides_experts(bucket) ? expert_shard_axes : shard_axes;
    if (const int size = layout.mesh().size(axes); shards && size > 1) {
      const int most = sharded[model.buckets[bucket].layers.front()] ? 3 : 2;
      each = {std::min(layout.zero, most), size, layout.index(worker, axes)};
    }
    each.offload = offload;
    split_into_units(each, model, bucket, unit_elements);
  }
}

int Sharding::contributors(const Placement& placement, int bucket) const {
  const BucketSpec& spec = placement.part_of(worker_).buckets[bucket];
  const int replicas =
      placement.layout().mesh().size(holder_axes(placement, bucket)) / of(bucket).size;
  return static_cast<int>(std::ssize(spec.layers) * replicas * spec.sharers.count);
}

ComputedList<int> Sharding::contributor_workers(const Placement& placement, int bucket) const {
  const BucketSpec& spec = placement.part_of(worker_).buckets[bucket];
  std::vector<int> stages(spec.layers.size());  // by use
  std::ranges::transform(spec.layers, stages.begin(),
                         [&](int layer) { return placement.stage_of_layer(layer); });
  const auto worker_at = [stages, mesh = placement.layout().mesh(), own = worker_,
                          axes = holder_axes(placement, bucket), sharers = spec.sharers,
                          shards = of(bucket).size, shard = of(bucket).index](int64_t index) {
    const auto row = static_cast<int>(index / sharers.count * shards + shard);  // use and replica
    const int holder = mesh.peer(own, axes, row % mesh.size(axes));
    const int sharer =
        mesh.peer(holder, Axis::Tensor, static_cast<int>(sharers.first + index % sharers.count));
    return mesh.peer(sharer, Axis::Pipeline, stages[row / mesh.size(axes)]);
  };
  return ComputedList<int>(contributors(placement, bucket), worker_at);
}

int Sharding::contributor_index(const Placement& placement, int bucket, int layer) const {
  const Layout& layout = placement.layout();
  const BucketSpec& spec = placement.part_of(worker_).buckets[bucket];
  const int64_t use = std::ranges::find(spec.layers, layer) - spec.layers.begin();
  const Axes axes = holder_axes(placement, bucket);
  const int64_t row = use * layout.mesh().size(axes) + layout.index(worker_, axes);
  const int64_t sharer = layout.index(worker_, Axis::Tensor) - spec.sharers.first;
  return static_cast<int>(row / of(bucket).size * spec.sharers.count + sharer);
}

std::optional<SavedShare> Sharding::saved_share(const Placement& placement, int bucket,
                                                int most) const {
  if (placement.home_of(bucket) != placement.layout().stage_of(worker_)) return std::nullopt;
  const std::vector<int>& users = placement.part_of(worker_).buckets[bucket].layers;
  const int holders = contributors(placement, bucket) / static_cast<int>(users.size());
  const int own = contributor_index(placement, bucket, users.front());
  if (holders <= most) return SavedShare{own, holders};
  const int index = (own + holders - bucket * most % holders) % holders;
  return index < most ? std::optional(SavedShare{index, most}) : std::nullopt;
}

std::vector<NormShard> Sharding::norm_shards(const Placement& placement) const {
  std::vector<NormShard> shards;
  const int stage = placement.layout().stage_of(worker_);
  for (const int bucket : placement.buckets_of(stage)) {
    const BucketSpec& spec = placement.part_of(worker_).buckets[bucket];
    if (!spec.trainable || spec.is_statistics()) continue;
    const ShardLayout& layout = of(bucket);
    const int count = contributors(placement, bucket);
    const ModelSpec& part = placement.part_of(worker_);
    const int first_of_experts = spec.of_experts ? part.expert_index * part.tensor_size : 0;
    for (const int layer : placement.uses(stage, bucket)) {
      const int own = contributor_index(placement, bucket, layer);
      for (int unit = 0; unit < layout.gradient_units(); ++unit) {
        shards.push_back({{bucket, unit},
                          own,
                          count,
                          first_of_experts + static_cast<int>(spec.sharers.first),
                          (unit * layout.size + layout.index) * count + own});
      }
    }
  }
  return shards;
}

}  // namespace actorpp
