#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "actorpp/error.hpp"
#include "actorpp/topology.hpp"
#include "spec/model_spec.hpp"

// What the topology says of `layers` and `recompute`, held against the model.
namespace actorpp {

/// The arguments of Topology::refuse, for a caller that may have other placements to try.
struct Objection {
  std::string key;
  std::string problem;
};

/// Reports an InputError from `call` at the topology's line for `key`.
template <class Call>
auto blaming(const Topology& topology, const std::string& key, const Call& call) {
  try {
    return call();
  } catch (const InputError& error) {
    topology.refuse(key, error.what());
  }
}

bool is_split_by_cost(const Topology& topology);

/// Device-map ranges that cover one stack of an encoder-decoder apply to both, as in transformers'
/// `parallelize`. This writes in the two looped pieces of each stage, and the schedule's
/// counterpart for those. Any other topology is returned as it is.
Topology with_map_on_both_stacks(Topology topology, const ModelSpec& model);

/// Why the model cannot be split into `pieces` as the topology says; empty if it can.
std::optional<Objection> object_to_pieces(const Topology& topology, const ModelSpec& model,
                                          int64_t pieces, int chunks);

/// The topology's list, or else the even split.
std::vector<int> given_split(const Topology& topology, const ModelSpec& model, int pieces);

}  // namespace actorpp
