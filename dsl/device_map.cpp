#include "dsl/device_map.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <set>
#include <sstream>
#include <utility>

#include "dsl/given.hpp"
#include "dsl/nearest.hpp"
#include "dsl/toml_text.hpp"

namespace actorpp::dsl {
namespace {

/// A device with the blocks from `begin` up to, but without, `end`.
struct BlockRange {
  int ordinal = 0;
  int begin = 0;
  int end = 0;
};

std::optional<int> count_in(std::string_view text) {
  const std::optional<int> count = whole_number(trimmed(text, " \t\r\n"));
  return count <= max_blocks ? count : std::nullopt;
}

std::optional<BlockRange> range_in(std::string_view text) {
  const size_t colon = text.find(':');
  const size_t dash = text.find('-', colon);
  if (dash == std::string_view::npos) return std::nullopt;
  const auto ordinal = count_in(text.substr(0, colon));
  const auto begin = count_in(text.substr(colon + 1, dash - colon - 1));
  const auto end = count_in(text.substr(dash + 1));
  if (!ordinal || !begin || !end || *end < *begin) return std::nullopt;
  return BlockRange{*ordinal, *begin, *end};
}

/// The ranges in model order.
std::vector<BlockRange> read_ranges_in_order(const Given& given) {
  std::vector<BlockRange> ranges;
  std::set<int> ordinals;
  std::istringstream parts(given.text());
  for (std::string part; std::getline(parts, part, ',');) {
    const std::optional<BlockRange> range = range_in(part);
    if (!range) {
      given.refuse(
          fmt::format(R"(cannot read "{}"; write DEVICE:FIRST-END for each stage, as in )"
                      R"("0:0-3,1:3-12", or a list of devices, as in ["cuda:0", "cuda:1"])",
                      excerpt(part)));
    }
    if (!ordinals.insert(range->ordinal).second) {
      given.refuse(
          fmt::format("device {} appears twice; give each device one range, or use "
                      "pipeline.virtual_stages and pipeline.layers for several",
                      range->ordinal));
    }
    ranges.push_back(*range);
    if (ranges.size() > max_stages) {
      given.refuse(fmt::format("more than {} stages; use fewer devices", max_stages));
    }
  }
  std::ranges::stable_sort(
      ranges, {}, [](const BlockRange& range) { return std::pair(range.begin, range.end); });
  return ranges;
}

/// The map in which each range starts where the one before it ends.
std::string mended_text(const std::vector<BlockRange>& ranges) {
  std::vector<int> ordinals;
  std::vector<int> counts;
  for (int next = 0; const BlockRange& range : ranges) {
    ordinals.push_back(range.ordinal);
    next += counts.emplace_back(std::max(range.end - next, 0));
  }
  return ranges_text(ordinals, counts);
}

void check_cover(const Given& given, const std::vector<BlockRange>& ranges) {
  const auto blocks = [](int begin, int end) {
    return end == begin + 1 ? fmt::format("block {} is", begin)
                            : fmt::format("blocks {} to {} are", begin, end - 1);
  };
  int next = 0;
  for (const BlockRange& range : ranges) {
    if (range.begin != next) {
      const std::string problem =
          range.begin > next
              ? fmt::format("a gap: {} on no device", blocks(next, range.begin))
              : fmt::format("an overlap: {} on two devices",
                            blocks(range.begin, std::clamp(range.end, range.begin + 1, next)));
      given.refuse(fmt::format("{}. A range leaves out its end, where the next one starts: try {}",
                               problem, excerpt(mended_text(ranges))));
    }
    next = range.end;
  }
}

[[noreturn]] void refuse_conflict(const Given& given, const Topology& topology,
                                  const std::string& key, const std::string& meaning) {
  given.refuse(fmt::format("this map means {}, but {} ({}) says otherwise; remove one of them",
                           excerpt(meaning), key, topology.origins.at(key)));
}

void read_ranges(const Given& given, Topology& topology) {
  const std::vector<BlockRange> ranges = read_ranges_in_order(given);
  check_cover(given, ranges);
  Topology::Pipeline& pipeline = topology.pipeline;
  std::vector<int> counts;
  for (const BlockRange& range : ranges) {
    pipeline.ordinals.push_back(range.ordinal);
    counts.push_back(range.end - range.begin);
  }

  using Layers = decltype(pipeline.layers);
  const int stages = static_cast<int>(ranges.size());
  if (topology.origins.contains("pipeline.stages") && pipeline.stages != stages) {
    refuse_conflict(given, topology, "pipeline.stages", fmt::format("stages = {}", stages));
  }
  // resolved.toml spells out a map that applies to an encoder and to a decoder.
  const bool both_stacks = pipeline.layers == Layers(for_both_stacks(counts));
  if (pipeline.layers != Layers(Topology::Split::ByCost) && pipeline.layers != Layers(counts) &&
      !both_stacks) {
    refuse_conflict(given, topology, "pipeline.layers", "layers = " + toml_list(counts));
  }
  if (pipeline.virtual_stages > 2) {
    refuse_conflict(given, topology, "pipeline.virtual_stages",
                    "one piece on each device, or two with an encoder");
  }
  pipeline.stages = stages;
  if (!both_stacks) pipeline.layers = counts;
  const std::string origin = topology.origins.at("pipeline.device_map");
  topology.origins["pipeline.stages"] = topology.origins["pipeline.layers"] = origin;
}

void read_devices(const Given& given, Topology& topology) {
  Topology::Pipeline& pipeline = topology.pipeline;
  for (const Given& item : given.items()) {
    std::string device = lower_case(item.text());
    const std::string kind = device.substr(0, device.find(':'));
    if (device != "cpu" && device != "cuda") {
      const auto ordinal = device.starts_with("cuda:") ? count_in(device.substr(5)) : std::nullopt;
      if (!ordinal) {
        item.refuse(fmt::format(R"("{}" is no device; write "cpu" or "cuda:N")", excerpt(device)));
      }
      device = fmt::format("cuda:{}", *ordinal);
    }
    if (pipeline.device != "auto" && pipeline.device != kind) {
      refuse_conflict(given, topology, "pipeline.device", "device = " + toml_text(kind));
    }
    pipeline.devices.push_back(device);
  }
  if (pipeline.devices.empty()) given.mismatch();
}

}  // namespace

void read_device_map(const Given& given, Topology& topology) {
  if (given.is_list()) {
    read_devices(given, topology);
  } else if (!given.is_word("auto")) {
    read_ranges(given, topology);
  }
}

std::string device_map_text(const Topology& topology) {
  const Topology::Pipeline& pipeline = topology.pipeline;
  if (!pipeline.devices.empty()) return toml_list(pipeline.devices);
  const auto* counts = std::get_if<std::vector<int>>(&pipeline.layers);
  if (counts == nullptr || counts->size() < pipeline.ordinals.size()) return "\"auto\"";
  const std::vector<int> first(counts->begin(), counts->begin() + std::ssize(pipeline.ordinals));
  if (*counts != first && *counts != for_both_stacks(first)) return "\"auto\"";
  return ranges_text(pipeline.ordinals, first);
}

std::vector<int> for_both_stacks(const std::vector<int>& counts) {
  std::vector<int> both = counts;
  both.insert(both.end(), counts.begin(), counts.end());
  return both;
}

std::string ranges_text(const std::vector<int>& ordinals, const std::vector<int>& counts) {
  std::vector<std::string> ranges;
  for (int stage = 0, first = 0; stage < std::ssize(counts); first += counts[stage++]) {
    ranges.push_back(fmt::format("{}:{}-{}", ordinals[stage], first, first + counts[stage]));
  }
  return fmt::format("\"{}\"", fmt::join(ranges, ","));
}

}  // namespace actorpp::dsl
