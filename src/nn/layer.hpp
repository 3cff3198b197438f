#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "actorpp/values.hpp"
#include "comm/process_group.hpp"
#include "nn/expert_counter.hpp"
#include "spec/model_spec.hpp"

namespace actorpp {

struct Objective;

/// Shows `visit` a matrix, some rows at a time and in order. The rows last only for that call.
using RowBlocks = std::function<void(
    const std::function<void(int64_t first_row, const at::Tensor& rows)>& visit)>;

/// A layer's view of one bucket, both flat. `gradient` is this layer's own, even where the weights
/// are shared, and undefined if they are frozen. It is fp32, while `weights` have the type that
/// activations have: bf16 unless the run is in fp32.
struct BucketView {
  at::Tensor weights;
  at::Tensor gradient;
  /// Grows when `weights` change, so that a layer may keep what it derives from them. It is 0
  /// while statistics are empty.
  const int64_t* revision = nullptr;
  /// There is memory beneath `weights` only while the layer runs, so no output may be a view of
  /// them, and nothing derived from them should be kept.
  bool resharded = false;
  /// There is memory beneath `gradient` only while the layer adds to it in its backward.
  bool gradient_sharded = false;
  /// If set, the bucket's first parameter is a matrix over the vocabulary that is never whole: the
  /// views give only its shape, and these its values. One W visits the gradient at most once.
  RowBlocks weight_blocks;
  RowBlocks gradient_blocks;
};

enum class Mode {
  Train,
  Evaluate,  // no dropout and no backward
  Decode,    // likewise; one sample, whose new tokens follow those in the cache
};

/// What a layer keeps from one Decode call to the next. It starts empty. With an encoder, only the
/// first call has `tokens` and `lengths`.
struct DecodeCache {
  int64_t position = 0;
  std::vector<at::Tensor> tensors;
};

struct Context {
  Mode mode = Mode::Train;
  uint64_t seed = 0;
  int64_t step = 0;
  DecodeCache* cache = nullptr;
  ProcessGroup* tensor_group = nullptr;  // each is null for a worker that is alone on that axis
  ProcessGroup* context_group = nullptr;
  Topology::SequenceMode sequence_mode = Topology::SequenceMode::None;
  bool recomputing = false;  // this microbatch has been through here before
  bool last_replica = true;  // the one that has samples in every step
  /// Unless it is 0, a head with resident weights computes at most this many logits at a time, and
  /// runs their backward at once.
  int64_t chunk_logits = 0;
  double loss_scale = 1;  // fp16's, which is a factor of the value of that name
  bool predicts = false;  // an evaluation returns value_names::predictions too
  ProcessGroup* expert_group = nullptr;
  ExpertCounter* expert_counter = nullptr;
  const Objective* objective = nullptr;  // in place of the cross-entropy
  bool pairs = false;  // of a chosen and a rejected sequence; nothing drops out then, as in TRL
  /// If set, a forward calls it between starting an exchange with its experts and waiting for that.
  std::function<void()> during_exchange;
};

/// Work that adds to weights' gradients, and owns the tensors that it needs.
using WeightWork = std::vector<std::function<void()>>;

/// What one microbatch left in one layer, which must outlive it.
class Backward {
 public:
  virtual ~Backward() = default;
  /// From the outputs' gradients to the inputs', once. An absent gradient is zero, and the head
  /// takes none. With `deferred`, every write to a weight's gradient goes there and none is made.
  virtual Values run(const Values& gradients, WeightWork* deferred) = 0;
  /// The same, but it returns nothing whenever it has started an exchange with its experts. Call it
  /// again then, with the same arguments.
  virtual std::optional<Values> run_to_exchange(const Values& gradients, WeightWork* deferred) {
    return run(gradients, deferred);
  }
};

struct ForwardResult {
  Values outputs;                      // with the inputs that later layers need
  std::unique_ptr<Backward> backward;  // null unless training, or if nothing here needs one
};

/// One layer on one worker. One thread at a time uses it.
class LayerInstance {
 public:
  virtual ~LayerInstance() = default;
  /// The same inputs and context give the same bits, which is what recomputing relies on.
  virtual ForwardResult forward(const Values& inputs, const Context& context) const = 0;
};

/// `model` is the worker's part. `buckets` match `model.layers[layer].buckets`, and decide the
/// device.
std::unique_ptr<LayerInstance> make_layer(const ModelSpec& model, int layer,
                                          const std::vector<BucketView>& buckets);

}  // namespace actorpp
