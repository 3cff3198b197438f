#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "actorpp/data.hpp"
#include "actorpp/events.hpp"
#include "actorpp/model.hpp"
#include "actorpp/topology.hpp"

// How the Python package gives the library transformers' own layers, for model.backend.
namespace actorpp {

/// A causal language model, cut into an embedding, blocks and a head.
struct CausalLm {
  /// An instance's tensors have their whole names, and values that mean nothing. Layers share the
  /// tensors that have the same name. The loads are for one sample of data.seq_len tokens in fp32.
  struct Part {
    Layer layer;
    bool writes_inputs = false;  // in place
    int twin = 0;                // the first layer that does the same work
    double forward_flops = 0;
    int64_t saved_bytes = 0;
    int64_t output_bytes = 0;
  };
  /// A whole parameter or buffer on the CPU, by name. Several threads call it at once.
  using Weights = std::function<at::Tensor(const std::string& name)>;

  std::string config_json;  // as an export writes it
  int64_t vocab_size = 0;
  std::optional<int64_t> max_positions;  // only where longer input cannot work
  /// The first gets "input_ids", [samples, tokens] with padding on the right, and the last gives
  /// "logits", [samples, tokens, vocabulary].
  std::vector<Part> parts;
  std::function<Weights(uint64_t seed)> initialize;
  /// Reads only the headers of a folder's safetensors, and throws InputError if they do not fit.
  std::function<Weights(const std::vector<std::filesystem::path>& files, const Notify&)> open;
  /// From one layer's weights to the tensors that the hub's checkpoints have. Empty: they are
  /// alike.
  std::function<Batch(const Batch& weights)> publish;
};

/// From config.json with the topology's overrides. It throws InputError for a model that it
/// refuses.
using TransformersBackend =
    std::function<CausalLm(const Topology& topology, const std::string& config_json)>;

/// For the whole process. Call it before any Runtime is made or command is run.
void use_transformers_backend(TransformersBackend backend);

}  // namespace actorpp
