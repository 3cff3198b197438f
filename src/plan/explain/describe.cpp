#include "plan/explain/describe.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>

#include "base/text.hpp"
#include "cost/costs.hpp"
#include "cost/memory.hpp"
#include "dsl/parallel.hpp"
#include "plan/resolve/axes.hpp"
#include "plan/resolve/devices.hpp"
#include "plan/resolve/resolve.hpp"
#include "spec/precision.hpp"

namespace actorpp {
namespace {

constexpr int most_workers_listed = 32;  // above this, a row stands for all of a stage's workers

std::string range_text(int first, int last) {
  return first == last ? fmt::to_string(first) : fmt::format("{}-{}", first, last);
}

std::string left_in_bf16_line(const ModelSpec& model) {
  const std::vector<std::string> linears = linears_left_in_bf16(model);
  const bool has_experts = model.experts > 0 && model.precision == Topology::Precision::Fp8;
  std::string experts = has_experts ? "In bf16:  the routers and the routed experts\n" : "";
  if (linears.empty()) return experts;
  return experts + fmt::format("In bf16:  {}, since fp8 needs widths that are multiples of {}\n",
                               fmt::join(linears, ", "), fp8_multiple);
}

std::string model_line(const ModelSpec& model) {
  int64_t trained = 0;
  for (const BucketSpec& bucket : model.buckets) trained += bucket.trainable ? bucket.elements : 0;
  return fmt::format(
      "Model:    {}, {}, {} parameters{}{}, {}\n{}", model.family, counted(model.blocks(), "block"),
      count_text(model.parameters()),
      model.experts > 0 ? fmt::format(" ({} active)", count_text(model.active_parameters())) : "",
      trained == model.parameters() ? "" : fmt::format(" ({} trained)", count_text(trained)),
      fmt::format("{}{}", precision_name(model.precision),
                  model.quantize == Topology::Quantize::Nf4 ? " on nf4" : ""),
      left_in_bf16_line(model));
}

std::string schedule_line(const Topology& topology, const Layout& layout) {
  const int chunks = layout.schedule.chunks;
  const int64_t fewest = topology.train.batch_size / layout.replicas / chunks;
  const int64_t most = (replica_samples(topology, layout.replicas) + chunks - 1) / chunks;
  const bool recomputes = std::ranges::max(layout.recompute) > 0;
  return fmt::format("Schedule: {}{}, {} of {}{}, layers {}{}\n",
                     std::filesystem::path(layout.schedule.name).filename().string(),
                     layout.barrier ? "" : " without a barrier", counted(chunks, "chunk"),
                     fewest == most ? "" : fmt::format("{} or ", fewest), counted(most, "sample"),
                     list_text(layout.blocks),
                     recomputes ? ", recompute " + list_text(layout.recompute) : "");
}

std::string unsharded_line(const Layout& layout) {
  if (layout.zero == 0 || layout.shards() > 1) return "";
  return fmt::format("Note:     zero = {} shards nothing here, as {} only one replica\n",
                     layout.zero, layout.replicas > 1 ? "a zero_group has" : "there is");
}

std::string both_stacks_line(const Topology& topology, const Layout& layout) {
  if (topology.pipeline.ordinals.empty() || layout.schedule.pieces() == layout.stages()) return "";
  return "Note:     the device map applies to the encoder and to the decoder, so the schedule is "
         "for "
         "two pieces on each device\n";
}

std::string zero_text(const Layout& layout) {
  std::string text = fmt::format(", ZeRO-{}", layout.zero);
  if (layout.zero_parameters < 1) {
    text += fmt::format(" for {:.3g}% of the parameters", 100 * layout.zero_parameters);
  }
  if (layout.zero_groups() > 1) text += fmt::format(" in groups of {}", *layout.zero_group);
  return text;
}

std::string worker_table(const Topology& topology, const ModelSpec& model, const Layout& layout) {
  const MemoryModel memory(topology, model, on_accelerators(layout.devices));
  const std::vector<WorkerMemory> workers = memory.workers(layout);
  const auto layers = stage_layers(model, layout);
  const int row_workers = layout.workers() > most_workers_listed ? layout.pipeline_groups() : 1;
  std::vector<std::pair<std::string, Axes>> axes = {{"stage", Axis::Pipeline},
                                                    {"replica", replica_axes}};
  if (layout.expert > 1) axes.emplace_back("expert", Axis::Expert);
  if (layout.context > 1) axes.emplace_back("sequence", Axis::Context);
  if (layout.tensor > 1) axes.emplace_back("tensor", Axis::Tensor);

  std::vector<std::vector<std::string>> rows = {{"rank"}};
  for (const auto& axis : axes) rows.back().push_back(axis.first);
  rows.back().insert(rows.back().end(), {"device", "layers", "parameters", "memory"});
  for (int first = 0; first < layout.workers(); first += row_workers) {
    const int last = first + row_workers - 1;
    const int stage = layout.stage_of(first);
    const std::string& device = layout.devices[first];
    int fullest = first;
    for (int worker = first; worker <= last; ++worker) {
      if (workers[worker].total() > workers[fullest].total()) fullest = worker;
    }
    std::vector<std::string>& row = rows.emplace_back();
    row.push_back(range_text(layout.rank_of(first), layout.rank_of(last)));
    for (const auto& [name, axis] : axes) {
      row.push_back(range_text(layout.index(first, axis), layout.index(last, axis)));
    }
    row.insert(row.end(),
               {device == layout.devices[last] ? device : device + " .. " + layout.devices[last],
                describe_layers(layout, stage),
                count_text(held_elements(memory.parts().of(fullest), layers[stage]).weights),
                bytes_text(workers[fullest].total())});
  }
  return table_text(rows);
}

}  // namespace

std::string mode_of(const Layout& layout) {
  std::vector<std::string_view> axes;
  if (layout.stages() > 1) axes.emplace_back("PP");
  if (layout.replicas > 1) axes.emplace_back("DP");
  if (layout.expert > 1) axes.emplace_back("EP");
  if (layout.tensor > 1) axes.emplace_back("TP");
  if (layout.sequence_mode != Topology::SequenceMode::None) axes.emplace_back("SP");
  return axes.empty() ? "single" : fmt::format("{}", fmt::join(axes, "+"));
}

std::string describe_offload(const Topology::Offload& offload) {
  std::vector<std::string> parts;
  for (const auto& [fraction, what] : {std::pair(offload.optimizer, "optimizer state"),
                                       std::pair(offload.parameters, "parameters")}) {
    if (fraction == 1) parts.push_back(fmt::format("all {}", what));
    if (fraction > 0 && fraction < 1) {
      parts.push_back(fmt::format("{:.3g}% of {}", 100 * fraction, what));
    }
  }
  return parts.empty() ? "" : fmt::format("offload of {}", fmt::join(parts, " and "));
}

std::string describe_mode(const Topology& topology, const Layout& layout) {
  std::string text = mode_of(layout);
  if (layout.sequence_mode != Topology::SequenceMode::None) {
    text += fmt::format(" ({})", dsl::mode_name(layout.sequence_mode));
  }
  if (layout.zero > 0) text += zero_text(layout);
  const std::string offload = describe_offload(topology.parallel.offload);
  if (!offload.empty()) text += ", " + offload;
  return fmt::format("{}, {} = {} on {}", text, axes_text(layout.stages(), layout),
                     counted(layout.workers(), "worker"), counted(layout.ranks, "rank"));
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
  return model_line(model) + fmt::format("Mode:     {}\n", describe_mode(topology, layout)) +
         unsharded_line(layout) + both_stacks_line(topology, layout) +
         schedule_line(topology, layout) + worker_table(topology, model, layout);
}

}  // namespace actorpp
