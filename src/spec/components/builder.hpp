#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "spec/buckets.hpp"
#include "spec/components/components.hpp"

namespace actorpp {

/// Records what components declare, for one sample on one worker.
class Builder {
 public:
  Builder(ModelSpec& spec, const Topology::Parallel& parallel);

  /// Fills every layer's `load` and `linears`, and returns the parameters.
  BucketTable declare_layers();

  const ModelSpec& spec() const { return spec_; }
  const Topology::Parallel& parallel() const { return parallel_; }
  LayerSpec& layer() { return spec_.layers[layer_]; }
  int layer_index() const { return layer_; }
  LayerLoad& load() { return layer().load; }
  bool is_sequence_parallel() const { return row_shards_ > 1; }

  /// This worker's part of a sample, under context parallelism.
  int64_t tokens() const {
    return (spec_.sample_tokens() + parallel_.sequence - 1) / parallel_.sequence;
  }
  /// Of `width` elements for each of those tokens.
  int64_t bytes(int64_t width) const;
  int64_t fp32_bytes(int64_t width) const { return tokens() * width * int64_t{sizeof(float)}; }
  /// The part of `size` that a worker has under sequence parallelism, which divides the rows of
  /// `x` unless its columns are sharded.
  int64_t local(const ValueSpec& x, int64_t size) const;

  /// `parameter` has its whole shape, and its name within the layer. Returns whether it is trained.
  bool parameter(ParameterRole role, ParameterSpec parameter,
                 const std::optional<ShardedDimension>& shard = {}, int dimension = 0);
  /// The same for a parameter that holds all of a layer's experts along `stacked`.
  struct ExpertDimension {
    int dimension = 0;
    int64_t outer = 1;  // the dimension is [outer, experts, inner]
    int64_t inner = 1;
  };
  bool expert_parameter(ParameterRole role, ParameterSpec parameter, ExpertDimension stacked,
                        const std::optional<ShardedDimension>& shard, int dimension);
  /// The component has only `count` of `things` to shard over the tensor workers.
  void limit_tensor_size(int64_t count, std::string_view things);
  void attention_heads(int64_t heads);
  void dropout(double probability) { spec_.has_dropout |= probability > 0; }

  void experts(const MoeSpec& moe);
  void rotary(const RotaryPositions& positions);
  void rules_out_ring(std::string_view obstacle) { spec_.ring_obstacle = obstacle; }
  void elementwise(int64_t width, bool requires_grad);
  void matmul(int64_t inputs, int64_t outputs, bool input_gradient, bool weight_gradient);
  /// The quantized matrices since the last call are dequantized together, for one product.
  void end_product();
  void saves(int64_t bytes) { load().saved_bytes += bytes; }
  /// What the backward takes at this point, beside the activations that are still saved.
  void temporaries(int64_t taken_bytes);

  void collective(Axis axis, Collective::Kind kind, ActionKind phase, int64_t token_bytes,
                  bool in_fp32 = false);
  /// Megatron's two operators, at the start and the end of a tensor-parallel region.
  void copy_to_tensor_parallel(int64_t width);
  void reduce_from_tensor_parallel(int64_t width);
  /// Starts a region whose several linears share one input, which is saved with all its rows.
  ValueSpec enter_tensor_parallel(ValueSpec x);

  // What later layers receive beside the hidden state, until their stack ends.
  std::optional<ValueSpec> encoder_output;
  int64_t position_bias_width = 0;
  int64_t router_columns = 0;  // of each sample's sums for the balancing loss

 private:
  void apply_settings(ParameterRole role, ParameterSpec& parameter) const;
  void finish_layer(const ValueSpec& hidden);

  ModelSpec& spec_;
  Topology::Parallel parallel_;
  int64_t row_shards_;
  int layer_ = 0;
  int64_t dequantized_ = 0;
  BucketTable buckets_;
};

}  // namespace actorpp
