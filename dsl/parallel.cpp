#include "dsl/parallel.hpp"

#include <fmt/format.h>

#include <array>

namespace actorpp::dsl {

using Mode = Topology::SequenceMode;

std::string_view mode_name(Mode mode) {
  constexpr std::array names = {"none", "split_gather", "ring", "all_to_all", "ring_attn"};
  return names.at(static_cast<size_t>(mode));
}

void check_parallel(const Topology& topology) {
  const Topology::Parallel& parallel = topology.parallel;
  const Mode mode = parallel.sequence_mode;
  if (is_within_tensor_group(mode) && parallel.sequence > 1) {
    topology.refuse("parallel.sequence",
                    fmt::format(R"({} has no use with sequence_mode = "{}", which divides a )"
                                R"(sequence among the tensor workers; set sequence = 1{}, or use )"
                                R"("all_to_all" or "ring_attn")",
                                parallel.sequence, mode_name(mode),
                                parallel.tensor == 1 ? " and tensor to 2 or more" : ""));
  }
  if (is_within_tensor_group(mode) && parallel.tensor == 1) {
    topology.refuse("parallel.sequence_mode",
                    fmt::format(R"("{}" divides a sequence among the tensor workers, and )"
                                R"(parallel.tensor is 1; raise it, or use "none")",
                                mode_name(mode)));
  }
  if (mode == Mode::None && parallel.sequence > 1) {
    topology.refuse("parallel.sequence",
                    fmt::format(R"({} workers need a way to attend over one sequence; set )"
                                R"(parallel.sequence_mode to "all_to_all" or "ring_attn")",
                                parallel.sequence));
  }
  if (mode != Mode::None && !is_within_tensor_group(mode) && parallel.sequence == 1) {
    topology.refuse("parallel.sequence_mode",
                    fmt::format(R"("{}" divides a sequence among parallel.sequence workers, and )"
                                R"(that is 1; raise it, or use "none")",
                                mode_name(mode)));
  }
}

}  // namespace actorpp::dsl
