#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "actorpp/schedule.hpp"
#include "actorpp/topology.hpp"
#include "base/range.hpp"
#include "mesh/mesh.hpp"

namespace actorpp {

struct Initializer {
  enum class Kind { Constant, Normal, Uniform, LogOfUniform };
  Kind kind = Kind::Constant;
  double value = 0;                 // the constant, the standard deviation, or the upper bound
  std::optional<int64_t> zero_row;  // an embedding's padding row

  static Initializer normal(double deviation) { return {Kind::Normal, deviation}; }
};

int64_t elements_of(const std::vector<int64_t>& shape);

/// The part of a parameter that one worker holds under tensor and expert parallelism.
struct Shard {
  std::vector<int64_t> whole_shape;
  /// For each dimension that is divided: ascending runs, which the worker keeps end to end.
  std::map<int, std::vector<Range>> runs;
};

/// What [optimizer] and its groups say of one parameter.
struct UpdateSettings {
  double lr_scale = 1;
  std::optional<double> weight_decay;  // its group's
  bool muon = false;
};

/// A parameter with the name and shape that transformers or PEFT stores. With a `shard`, the shape
/// is that of one worker's shard, and the initializer is still the whole parameter's.
struct ParameterSpec {
  std::string name;
  std::vector<int64_t> shape;
  Initializer initializer;
  std::vector<std::string> aliases;  // other names that folders store it under
  bool adapter = false;              // LoRA's or DoRA's own, such as "MODULE.lora_A.weight"
  int64_t offset = 0;                // in its bucket, in elements
  std::optional<Shard> shard;
  /// The gradients of a bucket's sharers are summed. False if each computes the whole gradient,
  /// unless sequence parallelism divides the rows: then only the first may add it.
  bool partial_gradient = true;
  /// What the hub's checkpoints call it, if not `name`. With "{}" for an expert's number, these
  /// are the matrices of each expert in turn.
  std::vector<std::string> published_as;
  bool saved_with_adapter = false;  // of model.lora.modules_to_save
  bool quantized = false;
  /// No worker has its fp32 values: checkpoints and exports take them from where they were loaded.
  bool frozen = false;
  UpdateSettings update;
  bool buffer = false;  // of a module

  bool in_adapter_file() const { return adapter || saved_with_adapter; }

  int64_t elements() const { return elements_of(shape); }
  const std::vector<int64_t>& whole_shape() const { return shard ? shard->whole_shape : shape; }
};

/// Parameters that lie end to end in one flat buffer, and are reduced, saved and moved together:
/// a layer's trained ones, its frozen ones, or one that several layers share. In a built-in
/// model, parts of a fused linear are neighbours, and matrices come before vectors. None is empty.
///
/// A layer's statistics are a bucket too, with `buffers` in place of parameters. What a step
/// observes takes the gradient's place, and is reduced as a gradient is.
struct BucketSpec {
  enum class Observed {
    Maxima,       // each row's first element joins that row's history
    PartialSums,  // their total replaces the buffers
    ExpertLoad,   // a router's bias moves by `bias_step`, towards an even load
  };

  std::vector<ParameterSpec> parameters;
  std::vector<int> layers;  // its users, ascending
  bool trainable = true;
  int64_t elements = 0;
  std::vector<ParameterSpec> buffers;  // checkpointed and moved; only a router's bias is exported
  Observed observed = Observed::Maxima;
  /// The tensor workers that hold these same values. Their gradients are summed.
  Range sharers = {0, 1};
  bool of_experts = false;  // the workers of an expert-parallel group hold different ones
  double bias_step = 0;
  /// Unless it is 0, the bucket is in NF4, with a scale for each run of this many elements. That is
  /// a block, or less where a worker's shards divide blocks.
  int64_t nf4_group = 0;

  /// In NF4 the buffer is of 4-byte words: the scales, and then the codes.
  int64_t stored_elements() const {
    return nf4_group == 0 ? elements : elements / nf4_group + (elements + 7) / 8;
  }
  bool has_master_weights() const { return parameters.empty() || !parameters.front().frozen; }
  bool uses_muon() const { return !parameters.empty() && parameters.front().update.muon; }
  bool is_statistics() const { return !buffers.empty(); }
  bool keeps_maxima() const { return is_statistics() && observed == Observed::Maxima; }
  bool is_reduced() const { return trainable || is_statistics(); }
  const std::vector<ParameterSpec>& tensors() const {
    return is_statistics() ? buffers : parameters;
  }
};

/// A head's logits for one sample.
struct Logits {
  int64_t rows = 0;
  int64_t columns = 0;
  bool saved = false;
  int64_t copies = 1;  // soft-capping keeps a second one for its backward

  bool operator==(const Logits&) const = default;
};

/// Under fp8.communication = "all", so many elements share a scale of one byte.
inline constexpr int64_t fp8_collective_block = 128;

/// A collective within a layer's forward or backward.
struct Collective {
  /// In a RingPass, every worker's rows visit all the others.
  enum class Kind { AllGather, ReduceScatter, AllReduce, AllToAll, RingPass };
  Axis axis = Axis::Tensor;
  Kind kind = Kind::AllReduce;
  ActionKind phase = ActionKind::Forward;
  int64_t token_bytes = 0;  // of the tensor, for each token
  bool in_fp32 = false;     // whatever the activations' type

  bool operator==(const Collective&) const = default;
};

/// What one sample of `data.seq_len` tokens costs in a layer, in the run's precision.
struct LayerLoad {
  double forward_flops = 0;
  double backward_input_flops = 0;
  double backward_weight_flops = 0;
  int64_t saved_bytes = 0;      // held from F to B
  int64_t queued_bytes = 0;     // held from B to W, when the backward is split
  int64_t output_bytes = 0;     // handed to the next layer
  int64_t sent_bytes = 0;       // the same, on its way to another stage
  double fp8_flops = 0;         // the part of the forward that is in fp8
  int64_t fp8_weights = 0;      // elements, whatever the samples
  int64_t temporary_bytes = 0;  // the most that a GPU's backward takes beyond what is saved
  Logits logits;
  std::vector<Collective> collectives;
  double attention_flops = 0;  // about the part of the forward that is attention's scores and sums
  double expert_flops = 0;     // the part that grows with the tokens that a worker's experts get
  int64_t dequantized_bytes = 0;  // the largest copy that a product makes of quantized weights

  bool operator==(const LayerLoad&) const = default;
};

/// A bridge is the encoder's last norm and the decoder's embedding.
enum class LayerKind { Embedding, Block, Bridge, Head };

struct Architecture;      // spec/architecture.hpp
class TransformersModel;  // spec/transformers_model.hpp
struct MoeSpec;
struct LinearSpec;  // spec/components/components.hpp

struct LayerSpec {
  std::string name;
  LayerKind kind = LayerKind::Block;
  std::vector<int> buckets;
  LayerLoad load;
  int twin = 0;                            // the first layer that does the same work as this one
  std::vector<const LinearSpec*> linears;  // in ModelSpec::architecture
  std::string prefix;                      // of its components' names
  const MoeSpec* moe = nullptr;
};

/// The fewest things that a component shards over the tensor workers.
struct TensorLimit {
  int64_t count = std::numeric_limits<int64_t>::max();
  std::string_view things;
};

struct ModelSpec {
  std::string family;       // config.json's model_type
  std::string config_json;  // the source's config with the overrides, as an export writes it
  int64_t vocab_size = 0;
  int64_t seq_len = 0;  // that the loads are for
  bool encoder_decoder = false;
  int encoder_layers = 0;  // those before the bridge
  int64_t decoder_start_token = 0;
  int64_t decoder_pad_token = 0;         // the decoder's input after an unscored label
  std::vector<int64_t> eos_tokens;       // generation_config.json's, or else the config's
  std::optional<int64_t> max_positions;  // only where longer input cannot work
  std::optional<Topology::Lora> lora;    // with its targets resolved
  bool transposed_linears = false;       // GPT-2 stores a block's linears as [in, out]
  Topology::Precision precision = Topology::Precision::Fp32;
  Topology::Fp8 fp8;
  std::vector<LayerSpec> layers;
  std::vector<BucketSpec> buckets;
  // A built-in family has the first, and a user's own layers have neither.
  std::shared_ptr<const Architecture> architecture;
  std::shared_ptr<const TransformersModel> transformers;
  int tensor_index = 0;  // in a part of a model: which of how many
  int tensor_size = 1;
  TensorLimit tensor_limit;
  int64_t attention_heads = 0;  // the greatest common divisor of the layers' counts
  bool has_dropout = false;
  int expert_index = 0;  // in a part of a model, as for the tensor workers
  int expert_size = 1;
  int64_t experts = 0;  // in each layer that has any
  Topology::Moe::Balance balance = Topology::Moe::Balance::None;
  double balance_coefficient = 0;
  std::string_view ring_obstacle;  // what the model has that ring attention cannot serve
  /// LongRoPE: a longer sequence has other angles at every position.
  std::optional<int64_t> short_positions;
  int sequences = 1;  // in a sample; a preference pair has two
  Topology::Quantize quantize = Topology::Quantize::None;
  Topology::Optimizer optimizer;
  std::string source_dtype;  // as the source's config names it
  /// By layer, if only some weights are trained: whether its input requires a gradient in any case.
  /// Components then need no backward for a trained parameter that nothing trained comes before.
  std::vector<bool> forces_gradient;

  int64_t sample_tokens() const { return sequences * seq_len; }
  bool layer_forces_gradient(int layer) const {
    return !forces_gradient.empty() && forces_gradient[layer];
  }

  int blocks() const;
  bool ends_stack(int layer) const { return layers[layer + 1].kind != LayerKind::Block; }
  int64_t parameters() const;
  /// Those that one token uses: of a layer's experts, only as many as its router chooses.
  int64_t active_parameters() const;
  /// Those of an adapter's file, or of a model's with the buffers that it stores, in the buckets'
  /// order.
  std::vector<const ParameterSpec*> list_parameters(bool adapters) const;

  /// The first layer of each piece, then the number of layers. The embedding is in the first
  /// piece, the head in the last, and a bridge goes with the block after it.
  std::vector<int> piece_bounds(const std::vector<int>& blocks_per_piece) const;
};

/// The model of `folder`/config.json (none if `folder` is empty) with the topology's overrides and
/// adapters. `separate_head` says whether the stored head differs from the stored embedding, where
/// the caller has looked. Throws InputError.
ModelSpec describe_model(const Topology& topology, const std::filesystem::path& folder,
                         std::optional<bool> separate_head = std::nullopt);

}  // namespace actorpp
