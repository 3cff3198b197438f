#include "program/placement.hpp"

#include <algorithm>
#include <utility>

#include "spec/parts.hpp"

namespace actorpp {

Placement::Placement(const ModelSpec& model, const Layout& layout)
    : Placement(model, std::make_shared<std::vector<Part>>(layout.expert * layout.tensor), layout) {
}

Placement::Placement(const ModelSpec& model, std::shared_ptr<std::vector<Part>> parts,
                     const Layout& layout)
    : model_(&model),
      parts_(std::move(parts)),
      layout_(layout),
      bounds_(model.piece_bounds(layout_.blocks)),
      buckets_of_stage_(layout_.stages()) {
  for (int piece = 0; piece < layout_.schedule.pieces(); ++piece) {
    stage_of_layer_.resize(end_layer(piece), layout_.schedule.stage_of_piece[piece]);
  }
  for (int bucket = 0; bucket < std::ssize(buckets()); ++bucket) {
    for (const int layer : buckets()[bucket].layers) {
      std::vector<int>& held = buckets_of_stage_[stage_of_layer(layer)];
      if (held.empty() || held.back() != bucket) held.push_back(bucket);
    }
  }
}

const ModelSpec& Placement::part_of(int worker) const {
  const int tensor = worker % layout_.tensor;
  const int expert = worker / (layout_.tensor * layout_.context) % layout_.expert;
  Part& part = (*parts_)[expert * layout_.tensor + tensor];
  std::call_once(part.once, [&] {
    part.spec = tensor_part(*model_, tensor, layout_.tensor, expert, layout_.expert);
  });
  return part.spec;
}

bool Placement::holds(int stage, int bucket) const {
  return std::ranges::binary_search(buckets_of(stage), bucket);
}

int Placement::home_of(int bucket) const {
  return stage_of_layer(buckets()[bucket].layers.front());
}

std::vector<int> Placement::uses(int stage, int bucket) const {
  std::vector<int> layers = buckets()[bucket].layers;
  std::erase_if(layers, [&](int layer) { return stage_of_layer(layer) != stage; });
  return layers;
}

std::shared_ptr<const Placement> Placement::moved(std::vector<int> blocks,
                                                  std::vector<int> recompute) const {
  Layout layout = layout_;
  layout.blocks = std::move(blocks);
  layout.recompute = std::move(recompute);
  return std::make_shared<const Placement>(Placement(*model_, parts_, layout));
}

}  // namespace actorpp
