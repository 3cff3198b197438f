#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace actorpp {

inline constexpr int max_stages = 4096;
inline constexpr int max_chunks = 65536;
/// The values of `pipeline.hardware` that name a built-in GPU rather than a file.
inline constexpr auto gpu_names = std::to_array<std::string_view>({"a100", "h100", "h200", "b200"});

/// A topology file, checked as far as is possible without the model. An empty optional is "auto".
/// Paths are absolute. docs/topology.md describes every key.
struct Topology {
  struct Lora {
    int rank = 8;
    double alpha = 16;
    double dropout = 0;
    std::vector<std::string> targets;  // empty: PEFT's default for the family
    bool rslora = false;
    bool dora = false;
    std::vector<std::string> modules_to_save;
    std::filesystem::path source;  // a PEFT adapter to start from
  };
  enum class Quantize { None, Nf4 };
  enum class Backend { Auto, Native, Transformers };
  struct Model {
    std::string source;              // an absolute folder, a hub name, or empty
    bool random_init = false;        // true as well when there is no source
    std::string config_json = "{}";  // [model.config]
    std::optional<Lora> lora;
    std::string revision = "main";  // of a hub name: a branch, a tag or a commit
    Quantize quantize = Quantize::None;
    Backend backend = Backend::Auto;
  };
  struct Data {
    /// What an entry of `train` or `eval` says beside its path. With a split, a relative path is a
    /// dataset on the hub.
    struct Source {
      double weight = 0;  // 0: the entries are not mixed by weight
      std::string split;
      std::string name;  // of a dataset's configuration
      std::string revision;

      bool operator==(const Source&) const = default;
    };
    enum class Overlong { Cut, Drop };

    bool random = false;  // train = "random"
    std::vector<std::filesystem::path> train;
    std::vector<std::filesystem::path> eval;
    int64_t seq_len = 512;
    bool shuffle = true;
    std::string tokenizer = "auto";             // or "bytes", an absolute folder, a hub name
    std::map<std::string, std::string> fields;  // our name -> the file's name
    std::filesystem::path chat_template;        // empty: the tokenizer's
    std::vector<Source> train_sources;          // by place in `train`; it may be shorter
    std::vector<Source> eval_sources;
    double eval_fraction = 0;
    bool pack = false;
    Overlong overlong = Overlong::Cut;
    std::optional<bool> apply_chat_template;
  };
  enum class Split { ByCost, Even };
  struct Pipeline {
    int stages = 1;
    std::optional<int> chunks;
    std::string schedule = "1f1b";  // a name, or the absolute path of a .csv
    std::optional<int> virtual_stages;
    std::variant<Split, std::vector<int>> layers = Split::ByCost;
    std::variant<bool, std::vector<int>> recompute = false;
    std::string device = "auto";
    std::vector<std::string> devices;  // device_map as a list: one a worker
    std::vector<int> ordinals;         // device_map as ranges: one a stage; it sets `layers` too
    std::string hardware;              // a GPU's name, an absolute file, or empty for this machine
    std::optional<int64_t> microbatch_size;  // in place of `chunks`
    bool barrier = true;
  };
  enum class Collectives { Auto, Ordered, Native };
  enum class Transport { Auto, Mpi, Nccl };
  /// The last four are lists: a mode for the tensor workers, and one for the sequence workers.
  enum class SequenceMode {
    None,
    SplitGather,
    Ring,
    AllToAll,
    RingAttention,
    SplitGatherAndAllToAll,
    RingAndAllToAll,
    SplitGatherAndRingAttention,
    RingAndRingAttention,
  };
  /// The fractions that live in the host's memory.
  struct Offload {
    double optimizer = 0;
    double parameters = 0;

    bool operator==(const Offload&) const = default;
  };
  struct Parallel {
    std::optional<int> replicas;
    Transport transport = Transport::Auto;
    int tensor = 1;
    int sequence = 1;
    SequenceMode sequence_mode = SequenceMode::None;
    int zero = 0;
    Offload offload;
    Collectives collectives = Collectives::Auto;
    std::optional<int> zero_group;
    double zero_parameters = 1;
    std::optional<int> prefetch;
    bool auto_offload = false;            // offload = "auto"
    std::optional<int64_t> memory_limit;  // in bytes
    int expert = 1;
  };

  struct Moe {
    enum class Balance { None, Sample, Bias };
    Balance balance = Balance::None;
    std::optional<double> coefficient;  // empty: the config's
  };
  enum class Precision { Fp32, Bf16, Fp8, Fp16 };
  enum class Objective { Sft, Dpo };
  struct Train {
    int64_t steps = 100;
    std::optional<double> epochs;  // if given, it decides the steps
    int64_t batch_size = 32;
    uint64_t seed = 0;
    Precision precision = Precision::Fp32;
    int64_t eval_every = 0;
    std::optional<int> threads;
    double loss_scale = 65536;  // where it starts, in fp16
    Objective objective = Objective::Sft;
    int64_t patience = 0;  // evaluations without a better loss that end the run; 0: none do
  };
  struct Dpo {
    double beta = 0.1;
  };
  struct Fp8 {
    enum class Recipe { Delayed, Current, Blockwise };
    enum class Format { Hybrid, E4m3 };
    Recipe recipe = Recipe::Delayed;
    Format format = Format::Hybrid;
    int64_t amax_history = 16;
    bool communication = false;  // between stages
    bool collectives = false;    // communication = "all"
  };
  enum class Algorithm { AdamW, Sgd, Muon };
  enum class AdjustLr { Original, MatchRmsAdamW };
  struct ParameterGroup {
    std::string match;  // a glob
    double lr_scale = 1;
    std::optional<double> weight_decay;  // empty: the optimizer's
    bool frozen = false;
    bool muon = true;  // false leaves its matrices to AdamW
  };
  enum class RateSchedule { Constant, Linear, Cosine, Step, Wsd };
  struct Optimizer {
    Algorithm algorithm = Algorithm::AdamW;
    double lr = 3e-4;
    std::array<double, 2> betas = {0.9, 0.999};
    double eps = 1e-8;
    double momentum = 0;  // Muon takes 0.95 for a 0 that no file gave
    double weight_decay = 0;
    bool decay_vectors = false;
    double clip_norm = 1;
    RateSchedule schedule = RateSchedule::Constant;
    int64_t warmup_steps = 0;
    int64_t step_size = 0;  // required by the step schedule
    double gamma = 0.1;
    double min_lr = 0;
    std::optional<int64_t> decay_steps;  // required by the wsd schedule
    std::optional<double> warmup_ratio;  // in place of `warmup_steps`
    AdjustLr adjust_lr = AdjustLr::Original;
    std::vector<ParameterGroup> groups;
  };
  struct Checkpoint {
    int64_t every = 100;
    int keep = 2;
    bool keep_best = false;
    int64_t snapshot_every = 0;
  };
  struct Supervisor {
    std::optional<bool> rebalance;
    double timeout_seconds = 60;
    std::optional<double> stall_timeout_seconds;
  };
  enum class Dtype { Float32, Bfloat16, Float16, Source };
  struct Output {
    std::filesystem::path dir;
    bool export_model = true;
    std::optional<std::array<int64_t, 2>> trace;  // first and last step; true is {1, INT64_MAX}
    int64_t ignore_steps = 1;
    bool tensorboard = false;
    bool profile = false;
    Dtype dtype = Dtype::Float32;
  };

  Model model;
  Data data;
  Pipeline pipeline;
  Parallel parallel;
  Moe moe;
  Train train;
  Fp8 fp8;
  Optimizer optimizer;
  Checkpoint checkpoint;
  Supervisor supervisor;
  Output output;

  std::filesystem::path file;                  // as the user named it
  std::map<std::string, std::string> origins;  // "pipeline.stages" -> "a.toml:12" or "--set"

  Dpo dpo;

  /// `overrides` are "table.key=VALUE". Both throw InputError.
  static Topology load(const std::filesystem::path& file,
                       const std::vector<std::string>& overrides = {});
  static Topology parse(std::string_view text, const std::filesystem::path& file,
                        const std::vector<std::string>& overrides = {});

  /// Every key, in a form that `parse` reads back to the same topology.
  std::string to_toml() const;

  /// Throws an InputError "ORIGIN: KEY: problem", for checks that need more than the file.
  [[noreturn]] void refuse(const std::string& key, const std::string& problem) const;
};

/// The topology language as a JSON Schema. It knows each key's values, but not which go together.
std::string topology_schema();
/// Every key, as "table.key".
std::vector<std::string> topology_keys();

}  // namespace actorpp
