#include "protocol/placement.hpp"

#include <algorithm>
#include <utility>

namespace actorpp {

Placement::Placement(const ModelSpec& model, Layout layout)
    : model_(&model),
      layout_(std::move(layout)),
      bounds_(model.piece_bounds(layout_.blocks)),
      buckets_of_stage_(layout_.stages()) {
  for (int piece = 0; piece < layout_.schedule.pieces(); ++piece) {
    stage_of_layer_.resize(end_layer(piece), layout_.schedule.stage_of_piece[piece]);
  }
  for (int bucket = 0; bucket < std::ssize(model.buckets); ++bucket) {
    for (const int layer : model.buckets[bucket].layers) {
      std::vector<int>& held = buckets_of_stage_[stage_of_layer(layer)];
      if (held.empty() || held.back() != bucket) held.push_back(bucket);
    }
  }
}

bool Placement::holds(int stage, int bucket) const {
  return std::ranges::binary_search(buckets_of(stage), bucket);
}

int Placement::home_of(int bucket) const {
  return stage_of_layer(model_->buckets[bucket].layers.front());
}

int Placement::holders(int bucket) const {
  return static_cast<int>(model_->buckets[bucket].layers.size()) * layout_.replicas;
}

Holder Placement::holder(int bucket, int index) const {
  const int layer = model_->buckets[bucket].layers[index / layout_.replicas];
  return {layout_.worker(stage_of_layer(layer), index % layout_.replicas), layer};
}

int Placement::holder_index(int bucket, Holder holder) const {
  const std::vector<int>& layers = model_->buckets[bucket].layers;
  const auto use = static_cast<int>(std::ranges::find(layers, holder.layer) - layers.begin());
  return use * layout_.replicas + layout_.replica_of(holder.worker);
}

std::shared_ptr<const Placement> Placement::moved(std::vector<int> blocks,
                                                  std::vector<int> recompute) const {
  Layout layout = layout_;
  layout.blocks = std::move(blocks);
  layout.recompute = std::move(recompute);
  return std::make_shared<const Placement>(*model_, std::move(layout));
}

}  // namespace actorpp
