#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "spec/sharding.hpp"

// The nodes of a layer's tree. They hold the whole model's sizes and transformers' module names.
// `declare` tells the Builder what a node needs on one worker, and returns the node's output.
namespace actorpp {

class Builder;

/// An activation on one worker.
struct ValueSpec {
  int64_t width = 0;  // elements for each token
  bool requires_grad = false;
  std::optional<ShardedDimension> shard;  // of its columns; without one it is replicated
  bool saved = false;                     // its producer keeps it for the backward already
  /// Within `Builder::enter_tensor_parallel`'s region: it has all rows, its gradient is a partial
  /// sum, and a linear on it has no collective.
  bool in_region = false;
  bool queued = false;  // another linear on it keeps it for W already
};

/// One of transformers' linear modules.
struct Projection {
  std::string module;
  int64_t outputs = 0;
  double deviation = 0;  // of new weights
};

/// Projections of one input, computed as one product.
struct LinearSpec {
  int64_t inputs = 0;
  std::vector<Projection> parts;
  bool bias = false;
  bool transposed = false;  // stored as [inputs, outputs], which rules out a second part
  bool tied = false;        // its weight is the embedding's table
  bool allows_fp8 = true;
  bool allows_nf4 = true;

  int64_t outputs() const;
  /// Row-parallel if `x` is sharded. Otherwise column-parallel, by `sections`: shards that lie end
  /// to end over the outputs, one or more for each projection.
  ValueSpec declare(Builder& builder, const ValueSpec& x,
                    std::span<const ShardedDimension> sections = {}) const;
  /// `x` for a further linear on it, which need not keep what this one keeps.
  ValueSpec shared_input(Builder& builder, ValueSpec x) const;
};

/// Normalizes each `width` columns of its input: a whole row, or one head.
struct NormSpec {
  std::string module;
  int64_t width = 0;
  double epsilon = 0;
  bool layer_norm = false;  // otherwise RMSNorm, which has no bias
  double initial = 1;
  bool zero_centered = false;  // the gain is 1 + weight

  NormSpec named(const std::string& name) const;
  ValueSpec declare(Builder& builder, const ValueSpec& x) const;
};

struct RotaryPositions {
  /// Llama 3 stretches long wavelengths alone, with a ramp between the two frequency factors.
  struct Ramp {
    double low_frequency_factor = 0;
    double high_frequency_factor = 0;
    int64_t original_positions = 0;
  };
  /// YaRN's ramp lies between two numbers of rotations over the original positions.
  struct Yarn {
    double fast_rotations = 32;
    double slow_rotations = 1;
    bool truncate = true;
    int64_t original_positions = 0;
  };
  /// LongRoPE has a factor for each frequency, and others for a sample above the original length.
  struct LongRope {
    std::vector<float> short_factors;
    std::vector<float> long_factors;
    int64_t original_positions = 0;
  };
  double theta = 0;
  double factor = 1;
  std::optional<Ramp> ramp;
  std::optional<Yarn> yarn;
  std::optional<LongRope> long_rope;
  double amplitude = 1;  // of the cosines and sines
  int64_t width = 0;     // the columns of a head that turn
};

struct AttentionSpec {
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_width = 0;
  LinearSpec input;  // queries, keys and values
  LinearSpec output;
  std::optional<LinearSpec> memory;  // cross-attention's keys and values, which `input` then lacks
  std::optional<NormSpec> query_norm;  // on each head, before the rotation
  std::optional<NormSpec> key_norm;
  std::optional<RotaryPositions> rotary;
  bool relative_bias = false;  // adds its stack's RelativeBiasSpec to the scores
  bool causal = true;
  double scale = 1;
  double dropout = 0;        // on the probabilities
  int64_t window = 0;        // the keys that a query sees, its own included; 0 is all
  std::string sinks;         // if not empty, a parameter with one more score for each head
  bool output_gate = false;  // each query head is followed by a gate for its output

  ValueSpec declare(Builder& builder, const ValueSpec& x) const;
};

/// DeepSeek's multi-head latent attention. All heads share one rotated part of their keys.
struct LatentAttentionSpec {
  int64_t heads = 0;
  int64_t unrotated_width = 0;  // of a query or key head, before its `rotary.width`
  int64_t value_width = 0;
  LinearSpec down;  // the queries' latent if they have one, the keys' latent, the rotated key
  std::optional<NormSpec> query_norm;  // on their latent
  NormSpec key_norm;
  LinearSpec queries;      // of their latent, or else of the input
  LinearSpec keys_values;  // of their latent
  LinearSpec output;
  RotaryPositions rotary;
  bool interleaved = true;  // neighbours turn together, not the two halves
  double scale = 1;
  double dropout = 0;

  /// The attention kernels take one width, so zeros fill up the narrower heads.
  int64_t head_width() const { return std::max(unrotated_width + rotary.width, value_width); }
  ValueSpec declare(Builder& builder, const ValueSpec& x) const;
};

/// Linear attention by the gated delta rule, after a short causal convolution and a SiLU.
struct GatedDeltaSpec {
  std::string module;  // of conv1d, A_log and dt_bias
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_width = 0;
  int64_t value_width = 0;
  int64_t kernel_size = 0;
  double deviation = 0;
  LinearSpec input;  // queries, keys, values and the output's gate
  LinearSpec rates;  // for each value head how much it writes, then how much it forgets
  NormSpec norm;     // on each head of the output
  LinearSpec output;

  ValueSpec declare(Builder& builder, const ValueSpec& x) const;
};

enum class Nonlinearity { Silu, Relu, GeluTanh, GeluErf };

struct MlpSpec {
  LinearSpec input;  // the gate, if any, then the rest
  LinearSpec output;
  Nonlinearity nonlinearity = Nonlinearity::Silu;
  double dropout = 0;  // after the activation

  bool gated() const { return input.outputs() > output.inputs; }
  ValueSpec declare(Builder& builder, const ValueSpec& x) const;
};

/// Chooses `top_k` experts for each token, and weighs them.
struct RouterSpec {
  std::string module;
  std::string published_module;  // if the hub's checkpoints have another name for it
  int64_t experts = 0;
  int64_t top_k = 0;
  double deviation = 0;
  bool bias = false;       // on the logits
  bool normalizes = true;  // the chosen weights sum to 1, before `scale`
  double scale = 1;
  /// DeepSeek-V3's: sigmoids in place of a softmax, and a bias that counts only in the choice. The
  /// choice is among the `top_groups` of `groups` whose best two experts score highest.
  bool sigmoid = false;
  int64_t groups = 1;
  int64_t top_groups = 1;

  std::string choice_bias() const { return module + ".e_score_correction_bias"; }
};

/// Gated MLPs whose matrices are stacked, as transformers holds them: gate_up_proj is
/// [experts, 2 * inner, width], and down_proj [experts, width, inner].
struct ExpertsSpec {
  /// gpt-oss's: (up + 1) * gate * sigmoid(alpha * gate), both clamped. Its matrices are transposed
  /// and have biases, and the columns of gate and up alternate.
  struct Clamped {
    double alpha = 0;
    double limit = 0;
  };
  std::string module;
  int64_t width = 0;
  int64_t inner = 0;
  double deviation = 0;
  Nonlinearity nonlinearity = Nonlinearity::Silu;
  std::optional<Clamped> clamped;
  std::vector<std::string> published_as;  // one expert's gate, up and down, as in ParameterSpec

  std::string gate_up() const { return module + ".gate_up_proj"; }
  std::string down() const { return module + ".down_proj"; }
};

/// A mixture of experts. Tensor workers divide every expert's inner columns, and expert-parallel
/// workers the experts.
struct MoeSpec {
  RouterSpec router;
  ExpertsSpec experts;
  std::optional<MlpSpec> shared;  // for every token
  std::optional<LinearSpec> shared_gate;

  ValueSpec declare(Builder& builder, const ValueSpec& x) const;
};

/// T5's bias on attention scores by distance, which a stack's first block computes for all.
struct RelativeBiasSpec {
  std::string module;
  int64_t heads = 0;
  int64_t buckets = 0;
  int64_t max_distance = 0;
  double deviation = 0;
  bool bidirectional = false;
};

/// x + dropout(post_norm(branch(norm(x)))), for each sublayer in turn.
struct BlockSpec {
  struct Sublayer {
    NormSpec norm;
    std::variant<AttentionSpec, LatentAttentionSpec, GatedDeltaSpec, MlpSpec, MoeSpec> branch;
    std::optional<NormSpec> post_norm;
  };
  std::string name;  // the prefix of its modules' names: "model.layers.3"
  std::vector<Sublayer> sublayers;
  double dropout = 0;
  std::optional<RelativeBiasSpec> relative_bias;

  ValueSpec declare(Builder& builder, const ValueSpec& x) const;
};

/// Starts a stack. With an `encoder_norm` it is a bridge, which first ends the encoder's.
struct EmbeddingSpec {
  struct Positions {
    std::string module;
    int64_t count = 0;
  };
  std::string module;
  int64_t vocabulary = 0;
  int64_t width = 0;
  double deviation = 0;
  bool tied = false;                 // several layers use the table
  std::vector<std::string> aliases;  // other names that folders store the table under
  std::optional<int64_t> padding_row;
  std::optional<Positions> positions;
  std::optional<NormSpec> encoder_norm;
  double dropout = 0;  // on the encoder's output too
  double scale = 1;

  ValueSpec declare(Builder& builder, const ValueSpec& x) const;
};

/// The final norm, the logits and the loss.
struct HeadSpec {
  NormSpec norm;
  LinearSpec logits;
  double dropout = 0;  // after the norm
  double input_scale = 1;
  double soft_cap = 0;  // unless it is 0, the logits become cap * tanh(logits / cap)

  ValueSpec declare(Builder& builder, const ValueSpec& x) const;
};

}  // namespace actorpp
