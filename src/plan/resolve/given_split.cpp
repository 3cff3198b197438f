#include "plan/resolve/given_split.hpp"

#include <fmt/format.h>

#include <numeric>

#include "base/text.hpp"
#include "dsl/device_map.hpp"
#include "plan/resolve/split.hpp"

namespace actorpp {
namespace {

int64_t sum(const std::vector<int>& counts) {
  return std::accumulate(counts.begin(), counts.end(), int64_t{0});
}

std::string pieces_text(const Topology& topology, int64_t pieces) {
  const int stages = topology.pipeline.stages;
  if (pieces == stages) return counted(stages, "stage");
  if (pieces % stages != 0) return fmt::format("the schedule's {} pieces", pieces);
  return fmt::format("{} pieces ({} x {} virtual_stages)", pieces, counted(stages, "stage"),
                     pieces / stages);
}

std::string blocks_text(const ModelSpec& model) {
  return counted(model.blocks(), "block") +
         (model.encoder_decoder ? " (the encoder's, then the decoder's)" : "");
}

/// A split that is right, in the form that the topology uses.
std::string example(const Topology& topology, const ModelSpec& model, int pieces) {
  const std::vector<int> blocks = even_split(model.blocks(), pieces);
  const std::vector<int>& ordinals = topology.pipeline.ordinals;
  if (ordinals.size() != blocks.size()) return "layers = " + list_text(blocks);
  return dsl::ranges_text(ordinals, blocks);
}

std::optional<Objection> object_to_layers(const Topology& topology, const ModelSpec& model,
                                          int pieces) {
  const auto* counts = std::get_if<std::vector<int>>(&topology.pipeline.layers);
  if (counts == nullptr) return std::nullopt;
  const bool mapped = !topology.pipeline.ordinals.empty();
  const auto objection = [&](const std::string& problem) {
    return Objection{mapped ? "pipeline.device_map" : "pipeline.layers",
                     fmt::format("{}; try {}", problem, example(topology, model, pieces))};
  };
  if (std::ssize(*counts) != pieces && mapped) {
    return objection(
        fmt::format("ranges give each device one piece, but this schedule has {}, so "
                    "it needs a list in place of the map",
                    pieces_text(topology, pieces)));
  }
  if (std::ssize(*counts) != pieces) {
    return objection(fmt::format("it lists {} for {}", counted(std::ssize(*counts), "number"),
                                 pieces_text(topology, pieces)));
  }
  if (sum(*counts) != model.blocks()) {
    return objection(fmt::format("it places {}, but the model has {}",
                                 counted(sum(*counts), "block"), blocks_text(model)));
  }
  for (int piece = 1; piece + 1 < pieces; ++piece) {
    if ((*counts)[piece] > 0) continue;
    return objection(
        fmt::format("piece {} has no block, and only the first and the last may have none", piece));
  }
  return std::nullopt;
}

std::optional<Objection> object_to_recompute(const Topology& topology, const ModelSpec& model,
                                             int pieces) {
  const Recompute& recompute = topology.pipeline.recompute;
  const auto* counts = std::get_if<std::vector<int>>(&recompute);
  if (counts == nullptr) return std::nullopt;
  const auto objection = [](const std::string& problem) {
    return Objection{"pipeline.recompute", problem};
  };
  if (std::ssize(*counts) != pieces) {
    return objection(fmt::format("it lists {} for {}; give one for each, or true",
                                 counted(std::ssize(*counts), "number"),
                                 pieces_text(topology, pieces)));
  }
  if (is_split_by_cost(topology)) {
    const int64_t needed = sum(least_blocks(pieces, recompute));
    if (needed <= model.blocks()) return std::nullopt;
    return objection(fmt::format("{} needs {}, but the model has {}; lower it, or write true",
                                 list_text(*counts), counted(needed, "block"), blocks_text(model)));
  }
  const std::vector<int> blocks = given_split(topology, model, pieces);
  for (int piece = 0; piece < pieces; ++piece) {
    if ((*counts)[piece] <= blocks[piece]) continue;
    return objection(fmt::format("piece {} cannot recompute {} of its {}; the most is {}", piece,
                                 (*counts)[piece], counted(blocks[piece], "block"),
                                 list_text(blocks)));
  }
  return std::nullopt;
}

}  // namespace

bool is_split_by_cost(const Topology& topology) {
  const auto* split = std::get_if<Topology::Split>(&topology.pipeline.layers);
  return split != nullptr && *split == Topology::Split::ByCost;
}

Topology with_map_on_both_stacks(Topology topology, const ModelSpec& model) {
  Topology::Pipeline& pipeline = topology.pipeline;
  auto* counts = std::get_if<std::vector<int>>(&pipeline.layers);
  if (!model.encoder_decoder && counts != nullptr && !pipeline.ordinals.empty() &&
      counts->size() > pipeline.ordinals.size()) {
    topology.refuse(
        "pipeline.device_map",
        fmt::format("ranges give each device one piece of {}, but pipeline.layers lists "
                    "two; remove one of them",
                    model.family));
  }
  if (!model.encoder_decoder || counts == nullptr || counts->size() != pipeline.ordinals.size()) {
    return topology;
  }
  const int encoder = model.encoder_layers - 1;
  const int decoder = model.blocks() - encoder;
  if (sum(*counts) != encoder && sum(*counts) != decoder) return topology;
  if (encoder != decoder) {
    topology.refuse(
        "pipeline.device_map",
        fmt::format("it covers one stack, but the encoder has {} and the decoder {}, so it "
                    "cannot apply to both; try {}, which counts the encoder's first",
                    counted(encoder, "block"), decoder, example(topology, model, pipeline.stages)));
  }
  if (pipeline.virtual_stages == 1) {
    topology.refuse(
        "pipeline.virtual_stages",
        "is 1, but pipeline.device_map covers one stack, which gives each device a piece "
        "of the encoder and one of the decoder; remove it");
  }
  auto* recomputed = std::get_if<std::vector<int>>(&pipeline.recompute);
  if (recomputed != nullptr && recomputed->size() == counts->size()) {
    *recomputed = dsl::for_both_stacks(*recomputed);
  }
  *counts = dsl::for_both_stacks(*counts);
  pipeline.virtual_stages = 2;
  std::string& schedule = pipeline.schedule;
  if (schedule == "1f1b") schedule = "interleaved";
  if (schedule == "zb-h1" || schedule == "zb-h2" || schedule == "zbv" || schedule == "dualpipev") {
    schedule = "auto";
  }
  return topology;
}

std::optional<Objection> object_to_pieces(const Topology& topology, const ModelSpec& model,
                                          int64_t pieces, int chunks) {
  if (pieces > model.blocks() + 2) {
    const bool stages_fit = topology.pipeline.stages <= model.blocks() + 2;
    return Objection{
        stages_fit && topology.pipeline.virtual_stages ? "pipeline.virtual_stages"
                                                       : "pipeline.stages",
        fmt::format("{} are too many for a model of {}: only the first and the last may hold "
                    "none, so use at most {} {}",
                    pieces_text(topology, pieces), blocks_text(model), model.blocks() + 2,
                    pieces == topology.pipeline.stages ? "stages" : "pieces")};
  }
  if (pieces * chunks > max_schedule_forwards) {
    return Objection{
        "pipeline.chunks",
        fmt::format("{} x {} chunks = {} forwards a step, and the limit is {}; use at most {}",
                    pieces_text(topology, pieces), chunks, pieces * chunks, max_schedule_forwards,
                    max_schedule_forwards / pieces)};
  }
  const auto objection = object_to_layers(topology, model, static_cast<int>(pieces));
  return objection ? objection : object_to_recompute(topology, model, static_cast<int>(pieces));
}

std::vector<int> given_split(const Topology& topology, const ModelSpec& model, int pieces) {
  const auto* counts = std::get_if<std::vector<int>>(&topology.pipeline.layers);
  return counts != nullptr ? *counts : even_split(model.blocks(), pieces);
}

}  // namespace actorpp
