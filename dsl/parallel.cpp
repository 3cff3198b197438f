#include "dsl/parallel.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

namespace actorpp::dsl {
namespace {

using Mode = Topology::SequenceMode;

/// By mode: its tensor mode and its context mode.
constexpr auto mode_parts = std::to_array<std::pair<Mode, Mode>>({
    {Mode::None, Mode::None},
    {Mode::SplitGather, Mode::None},
    {Mode::Ring, Mode::None},
    {Mode::None, Mode::AllToAll},
    {Mode::None, Mode::RingAttention},
    {Mode::SplitGather, Mode::AllToAll},
    {Mode::Ring, Mode::AllToAll},
    {Mode::SplitGather, Mode::RingAttention},
    {Mode::Ring, Mode::RingAttention},
});

void check_sequence_modes(const Topology& topology) {
  const Topology::Parallel& parallel = topology.parallel;
  const Mode tensor = tensor_mode(parallel.sequence_mode);
  const Mode context = context_mode(parallel.sequence_mode);
  const bool listed = tensor != Mode::None && context != Mode::None;
  const char* cure = listed ? "take that mode out of the list" : R"(use "none")";
  if (tensor != Mode::None && context == Mode::None && parallel.sequence > 1) {
    const std::string cures =
        parallel.tensor == 1
            ? R"( and tensor to 2 or more, or use "all_to_all" or "ring_attn")"
            : fmt::format(R"(, or add "all_to_all" or "ring_attn", as in ["{}", "ring_attn"])",
                          mode_name(tensor));
    topology.refuse("parallel.sequence",
                    fmt::format(R"({} has no use with sequence_mode = "{}", which divides a )"
                                R"(sequence among the tensor workers; set sequence = 1{})",
                                parallel.sequence, mode_name(tensor), cures));
  }
  if (tensor != Mode::None && parallel.tensor == 1) {
    topology.refuse("parallel.sequence_mode",
                    fmt::format(R"("{}" divides a sequence among the tensor workers, and )"
                                R"(parallel.tensor is 1; raise it, or {})",
                                mode_name(tensor), cure));
  }
  if (context == Mode::None && parallel.sequence > 1) {
    topology.refuse("parallel.sequence",
                    fmt::format(R"({} workers need a way to attend over one sequence; set )"
                                R"(parallel.sequence_mode to "all_to_all" or "ring_attn")",
                                parallel.sequence));
  }
  if (context != Mode::None && parallel.sequence == 1) {
    topology.refuse("parallel.sequence_mode",
                    fmt::format(R"("{}" divides a sequence among parallel.sequence workers, and )"
                                R"(that is 1; raise it, or {})",
                                mode_name(context), cure));
  }
}

void check_zero(const Topology& topology) {
  const Topology::Parallel& parallel = topology.parallel;
  if (parallel.zero_group && parallel.zero == 0) {
    topology.refuse("parallel.zero_group",
                    fmt::format(R"({} has no use, as parallel.zero is 0 and shards nothing; set )"
                                R"(zero to 1, 2 or 3, or zero_group = "auto")",
                                *parallel.zero_group));
  }
  if (parallel.zero_group.value_or(parallel.expert) % parallel.expert != 0) {
    topology.refuse("parallel.zero_group",
                    fmt::format(R"({} is not a multiple of parallel.expert = {}, and a ZeRO group )"
                                R"(must have every expert; use a multiple, or "auto")",
                                *parallel.zero_group, parallel.expert));
  }
  if (parallel.zero_parameters < 1 && parallel.zero < 3) {
    topology.refuse("parallel.zero_parameters",
                    fmt::format("{} has no use, as parallel.zero is {} and shards no parameters; "
                                "set zero = 3, or zero_parameters = 1",
                                parallel.zero_parameters, parallel.zero));
  }
  if (parallel.prefetch && parallel.zero < 3 && parallel.offload.parameters == 0 &&
      !parallel.auto_offload) {
    topology.refuse("parallel.prefetch",
                    fmt::format(R"({} has no use, as parallel.zero is {} and every worker keeps )"
                                R"(its weights whole; set zero = 3, or prefetch = "auto")",
                                *parallel.prefetch, parallel.zero));
  }
}

}  // namespace

Mode tensor_mode(Mode mode) { return mode_parts.at(static_cast<size_t>(mode)).first; }

Mode context_mode(Mode mode) { return mode_parts.at(static_cast<size_t>(mode)).second; }

Mode both_modes(Mode tensor, Mode context) {
  return static_cast<Mode>(std::ranges::find(mode_parts, std::pair(tensor, context)) -
                           mode_parts.begin());
}

std::vector<std::string> mode_names(Mode mode) {
  constexpr std::array names = {"none", "split_gather", "ring", "all_to_all", "ring_attn"};
  const auto name = [&](Mode one) { return names.at(static_cast<size_t>(one)); };
  if (mode <= Mode::RingAttention) return std::vector<std::string>(1, name(mode));
  return {std::string(name(tensor_mode(mode))), std::string(name(context_mode(mode)))};
}

std::string mode_name(Mode mode) { return fmt::format("{}", fmt::join(mode_names(mode), " + ")); }

void check_parallel(const Topology& topology) {
  check_sequence_modes(topology);
  check_zero(topology);
}

}  // namespace actorpp::dsl
