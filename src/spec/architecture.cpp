#include "spec/architecture.hpp"

#include <algorithm>

#include "spec/components/builder.hpp"

namespace actorpp {
namespace {

LayerSpec layer_of(const BlockSpec& block) {
  return {.name = block.name, .prefix = block.name + "."};
}
LayerSpec layer_of(const HeadSpec&) { return {"head", LayerKind::Head}; }
LayerSpec layer_of(const EmbeddingSpec& embedding) {
  if (embedding.encoder_norm) return {"bridge", LayerKind::Bridge};
  return {"embedding", LayerKind::Embedding};
}

}  // namespace

std::vector<std::string> Architecture::tied_names() const {
  std::vector<std::string> names;
  for (const auto& layer : layers) {
    const auto* table = std::get_if<EmbeddingSpec>(&layer);
    if (table == nullptr || !table->tied) continue;
    names.push_back(table->module + ".weight");
    names.insert(names.end(), table->aliases.begin(), table->aliases.end());
  }
  if (head().logits.tied) names.push_back(head().logits.parts.front().module + ".weight");
  return names;
}

void declare_model(ModelSpec& spec) {
  spec.layers.clear();
  for (const auto& tree : spec.architecture->layers) {
    spec.layers.push_back(std::visit([](const auto& root) { return layer_of(root); }, tree));
  }
  const auto bridge = std::ranges::find(spec.layers, LayerKind::Bridge, &LayerSpec::kind);
  spec.encoder_decoder = bridge != spec.layers.end();
  spec.encoder_layers = spec.encoder_decoder ? static_cast<int>(bridge - spec.layers.begin()) : 0;
  Builder(spec, {}).declare_layers().move_into(spec);

  std::vector<int> originals;
  for (int layer = 0; layer < std::ssize(spec.layers); ++layer) {
    LayerSpec& own = spec.layers[layer];
    const auto twin = std::ranges::find_if(originals, [&](int other) {
      return spec.layers[other].kind == own.kind && spec.layers[other].load == own.load;
    });
    own.twin = twin == originals.end() ? originals.emplace_back(layer) : *twin;
  }
}

void divide_loads(ModelSpec& part, const Topology::Parallel& parallel) {
  Builder(part, parallel).declare_layers();
}

}  // namespace actorpp
