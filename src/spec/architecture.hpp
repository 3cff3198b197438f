#pragma once

#include <string>
#include <variant>
#include <vector>

#include "spec/components/components.hpp"
#include "spec/model_spec.hpp"

namespace actorpp {

/// A model as one tree of components for each layer. Its tensor-parallel parts share it.
struct Architecture {
  std::vector<std::variant<EmbeddingSpec, BlockSpec, HeadSpec>> layers;
  std::string optional_prefix;  // folders saved without a head leave it off every name

  const EmbeddingSpec& embedding() const { return std::get<EmbeddingSpec>(layers.front()); }
  /// The names under which the embedding's table is used; none unless it is tied.
  std::vector<std::string> tied_names() const;
  const HeadSpec& head() const { return std::get<HeadSpec>(layers.back()); }
};

/// Makes `layers` and `buckets` anew from what the components declare. With an encoder, the loads
/// are for `seq_len` tokens on each side.
void declare_model(ModelSpec& spec);

/// Makes each `load` that of one worker, when `parallel` divides a sample's rows among several.
void divide_loads(ModelSpec& part, const Topology::Parallel& parallel);

}  // namespace actorpp
