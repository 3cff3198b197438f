#include "plan/describe.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>

#include "plan/costs.hpp"
#include "plan/devices.hpp"
#include "plan/memory.hpp"
#include "plan/resolve.hpp"
#include "plan/text.hpp"
#include "spec/precision.hpp"

namespace actorpp {
namespace {

constexpr int most_workers_listed = 32;  // above this, a row stands for all of a stage's replicas

std::string range_text(int first, int last) {
  return first == last ? fmt::to_string(first) : fmt::format("{}-{}", first, last);
}

std::string left_in_bf16_line(const ModelSpec& model) {
  const std::vector<std::string> linears = linears_left_in_bf16(model);
  if (linears.empty()) return "";
  return fmt::format("In bf16:  {}, since fp8 needs widths that are multiples of {}\n",
                     fmt::join(linears, ", "), fp8_multiple);
}

std::string model_line(const ModelSpec& model) {
  int64_t trained = 0;
  for (const BucketSpec& bucket : model.buckets) trained += bucket.trainable ? bucket.elements : 0;
  return fmt::format(
      "Model:    {}, {}, {} parameters{}, {}\n{}", model.family, counted(model.blocks(), "block"),
      count_text(model.parameters()),
      trained == model.parameters() ? "" : fmt::format(" ({} trained)", count_text(trained)),
      precision_name(model.precision), left_in_bf16_line(model));
}

std::string schedule_line(const Topology& topology, const Layout& layout) {
  const int chunks = layout.schedule.chunks;
  const int64_t fewest = topology.train.batch_size / layout.replicas / chunks;
  const int64_t most = (replica_samples(topology, layout.replicas) + chunks - 1) / chunks;
  const bool recomputes = std::ranges::max(layout.recompute) > 0;
  return fmt::format("Schedule: {}, {} of {}{}, layers {}{}\n",
                     std::filesystem::path(layout.schedule.name).filename().string(),
                     counted(chunks, "chunk"), fewest == most ? "" : fmt::format("{} or ", fewest),
                     counted(most, "sample"), list_text(layout.blocks),
                     recomputes ? ", recompute " + list_text(layout.recompute) : "");
}

std::string worker_table(const Topology& topology, const ModelSpec& model, const Layout& layout) {
  const auto memory = MemoryModel(topology, model, on_accelerators(layout.devices)).stages(layout);
  const auto layers = stage_layers(model, layout);
  const int row_workers = layout.workers() > most_workers_listed ? layout.replicas : 1;
  std::vector<std::vector<std::string>> rows = {
      {"rank", "stage", "replica", "device", "layers", "parameters", "memory"}};
  for (int first = 0; first < layout.workers(); first += row_workers) {
    const int last = first + row_workers - 1;
    const int stage = layout.stage_of(first);
    const std::string& device = layout.devices[first];
    rows.push_back(
        {range_text(layout.rank_of(first), layout.rank_of(last)), fmt::to_string(stage),
         range_text(layout.replica_of(first), layout.replica_of(last)),
         device == layout.devices[last] ? device : device + " .. " + layout.devices[last],
         describe_layers(layout, stage), count_text(held_elements(model, layers[stage]).weights),
         bytes_text(memory[stage].total())});
  }
  return table_text(rows);
}

}  // namespace

std::string mode_of(const Layout& layout) {
  if (layout.stages() > 1) return layout.replicas > 1 ? "PP+DP" : "PP";
  return layout.replicas > 1 ? "DP" : "single";
}

std::string describe_layers(const Layout& layout, int stage) {
  const std::vector<int>& placement = layout.schedule.stage_of_piece;
  std::vector<std::string> ranges;
  int blocks = 0;
  for (int piece = 0, first = 0; piece < std::ssize(placement); first += layout.blocks[piece++]) {
    if (placement[piece] != stage || layout.blocks[piece] == 0) continue;
    ranges.push_back(range_text(first, first + layout.blocks[piece] - 1));
    blocks += layout.blocks[piece];
  }
  std::vector<std::string> parts;
  if (placement.front() == stage) parts.emplace_back("embedding");
  if (blocks > 0) {
    parts.push_back(
        fmt::format("{} {}", blocks == 1 ? "block" : "blocks", fmt::join(ranges, ", ")));
  }
  if (placement.back() == stage) parts.emplace_back("head");
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string describe_layout(const Topology& topology, const ModelSpec& model,
                            const Layout& layout) {
  return model_line(model) +
         fmt::format("Mode:     {}, {} x {} = {} on {}\n", mode_of(layout),
                     counted(layout.stages(), "stage"), counted(layout.replicas, "replica"),
                     counted(layout.workers(), "worker"), counted(layout.ranks, "rank")) +
         schedule_line(topology, layout) + worker_table(topology, model, layout);
}

}  // namespace actorpp
