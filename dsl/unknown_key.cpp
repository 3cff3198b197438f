#include "dsl/unknown_key.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <string_view>
#include <vector>

#include "dsl/keys.hpp"
#include "dsl/nearest.hpp"

namespace actorpp::dsl {
namespace {

struct ForeignNames {
  std::string_view advice;
  std::vector<std::string_view> names;
};

/// What other trainers call our keys.
const std::vector<ForeignNames>& foreign_names() {
  static const std::vector<ForeignNames> all = {
      {"use pipeline.chunks",
       {"num_microbatches", "n_microbatches", "microbatches", "micro_batches", "n_chunks",
        "num_chunks", "gradient_accumulation_steps"}},
      {"use pipeline.virtual_stages",
       {"num_model_chunks", "vpp", "virtual_pipeline_model_parallel_size"}},
      {"use pipeline.stages",
       {"pp", "pp_size", "num_stages", "n_stages", "pipeline_parallel_size",
        "pipeline_model_parallel_size", "pipeline_parallel_degree"}},
      {"use parallel.replicas",
       {"dp", "dp_size", "data_parallel_size", "data_parallel_replicate_degree"}},
      {"use parallel.tensor",
       {"tp", "tp_size", "tensor_parallel", "tensor_parallel_size", "tensor_parallel_degree",
        "tensor_model_parallel_size", "model_parallel_size", "mp"}},
      {R"(use parallel.sequence, with sequence_mode = "ring_attn")",
       {"cp", "cp_size", "context_parallel", "context_parallel_size", "context_parallel_degree"}},
      {R"(use parallel.sequence, with sequence_mode = "all_to_all" or "ring_attn")",
       {"sp", "sp_size", "sequence_parallel_size", "sequence_parallel_degree", "ulysses",
        "ulysses_degree", "ulysses_sequence_parallel_size"}},
      {R"(use parallel.sequence_mode: "split_gather" is Megatron's sequence parallelism)",
       {"sequence_parallel", "enable_sequence_parallelism", "sequence_parallelism_mode",
        "sp_mode"}},
      {"use parallel.zero: 1 shards optimizer state, 2 gradients too, 3 parameters too",
       {"zero_stage", "zero_optimization", "zero_level", "fsdp", "sharding_strategy",
        "use_distributed_optimizer", "data_parallel_shard_degree"}},
      {"use parallel.offload",
       {"cpu_offload", "offload_optimizer", "offload_param", "offload_params", "offload_optim_frac",
        "offload_param_frac", "optimizer_cpu_offload", "enable_cpu_offload"}},
      {"use parallel.offload = \"auto\"", {"placement_policy"}},
      {"use parallel.zero_group, the replicas that share one set of shards",
       {"extra_dp", "extra_dp_size", "hsdp", "hybrid_shard", "zero_hpz_partition_size"}},
      {"use parallel.expert",
       {"ep", "ep_size", "expert_parallel", "expert_parallel_size", "expert_parallel_degree",
        "expert_model_parallel_size"}},
      {"use moe.balance", {"moe_router_load_balancing_type", "moe_router_enable_expert_bias"}},
      {"use moe.coefficient",
       {"moe_aux_loss_coeff", "aux_loss_coef", "load_balance_coeff",
        "moe_router_bias_update_rate"}},
      {"use parallel.zero_parameters", {"shard_param_frac"}},
      {"use parallel.prefetch", {"prefetch_num", "max_prefetch"}},
      {"use pipeline.microbatch_size or pipeline.chunks, and train.batch_size for the whole step",
       {"mbs", "micro_batch_size", "per_device_train_batch_size"}},
      {"use train.loss_scale", {"initial_scale", "init_scale", "initial_loss_scale"}},
      {"use optimizer.min_lr", {"min_learning_rate", "eta_min"}},
      {"use optimizer.decay_steps", {"lr_decay_iters", "lr_decay_steps", "num_decay_steps"}},
      {"use train.batch_size", {"gbs", "global_batch_size", "train_batch_size"}},
      {"use pipeline.layers", {"balance", "partition_method", "split_points"}},
      {"use pipeline.recompute", {"gradient_checkpointing", "activation_checkpointing"}},
      {"use model.quantize", {"load_in_4bit", "bnb_4bit_quant_type", "quantization_bit"}},
      {"use model.lora.alpha", {"lora_alpha"}},
      {"use model.lora.dropout", {"lora_dropout"}},
      {"use model.lora.rslora", {"use_rslora", "peft_use_rslora"}},
      {"use model.lora.dora", {"use_dora", "peft_use_dora"}},
      {"use model.lora.modules_to_save", {"lora_modules_to_save"}},
      {"use model.lora.source", {"lora_model_dir", "adapter_name_or_path"}},
      {"use data.train", {"datasets", "dataset", "dataset_name"}},
      {"use data.pack", {"packing", "sample_packing"}},
      {"use data.eval_fraction", {"val_set_size", "val_size", "test_size"}},
      {"use data.overlong", {"excess_length_strategy", "truncation"}},
      {"use train.objective", {"rl", "loss_type"}},
      {"use train.patience", {"early_stopping_patience"}},
      {"use dpo.beta", {"rl_beta", "pref_beta"}},
      {"use checkpoint.keep_best", {"load_best_model_at_end", "save_best"}},
      {"use optimizer.adjust_lr", {"adjust_lr_fn"}},
      {"use model.source",
       {"base_model", "model_name", "model_name_or_path", "pretrained_model_name_or_path"}},
      {"use model.lora.rank", {"r", "lora_r"}},
      {"use model.lora.targets", {"target_modules", "lora_target_modules"}},
      {"use data.seq_len",
       {"seq_length", "sequence_length", "max_length", "max_seq_length", "sequence_len",
        "block_size"}},
      {"use train.steps", {"max_steps", "num_steps", "train_iters"}},
      {"use train.epochs", {"num_epochs", "num_train_epochs"}},
      {"use train.eval_every", {"eval_steps", "eval_interval"}},
      {"use train.precision", {"bf16", "fp16", "amp", "mixed_precision", "dtype", "torch_dtype"}},
      {"use fp8.amax_history", {"amax_history_len", "fp8_amax_history_len"}},
      {"use fp8.communication", {"fp8_communication"}},
      {"use optimizer.lr", {"learning_rate"}},
      {"use optimizer.clip_norm", {"max_grad_norm", "clip_grad", "grad_clip", "gradient_clipping"}},
      {"use optimizer.schedule", {"lr_scheduler", "lr_scheduler_type", "lr_decay_style"}},
      {"use checkpoint.every", {"save_steps", "save_interval"}},
      {"use checkpoint.keep", {"save_total_limit"}},
      {"use output.dir", {"output_dir"}},
      {"put it in [model.config]",
       {"model_type", "hidden_size", "intermediate_size", "num_hidden_layers",
        "num_attention_heads", "num_key_value_heads", "vocab_size"}},
  };
  return all;
}

std::optional<std::string> foreign_advice(const std::string& name) {
  const std::string lower = lower_case(name);
  for (const auto& [advice, names] : foreign_names()) {
    if (std::ranges::find(names, lower) != names.end()) return std::string(advice);
  }
  return std::nullopt;
}

/// The names of the keys in `table`, or in all tables.
std::vector<std::string> key_names(const std::optional<std::string>& table) {
  std::vector<std::string> names;
  for (const Key& key : keys()) {
    if (!table || key.table == *table) names.push_back(key.name);
  }
  for (const std::string& inner : tables()) {
    if (table && inner.starts_with(*table + ".")) names.push_back(inner.substr(table->size() + 1));
  }
  return names;
}

/// "pipeline.schedule or optimizer.schedule"; empty if no key has this name.
std::string homes_of(const std::string& name) {
  std::vector<std::string> homes;
  for (const Key& key : keys()) {
    if (key.name == name) homes.push_back(key.dotted());
  }
  return fmt::format("{}", fmt::join(homes, " or "));
}

std::string advice_for(const std::string& table, const std::string& name) {
  const std::string lower = lower_case(name);
  const std::vector<std::string> siblings = key_names(table);
  if (std::ranges::find(siblings, lower) != siblings.end()) {
    return fmt::format("keys are lower case: write {}", lower);
  }
  if (const std::string homes = homes_of(lower); !homes.empty()) {
    return fmt::format("it belongs in another table: {}", homes);
  }
  if (const auto advice = foreign_advice(name)) return *advice;
  if (const auto sibling = nearest_name(name, siblings)) {
    return fmt::format("did you mean {}.{}?", table, *sibling);
  }
  if (const auto other = nearest_name(name, key_names(std::nullopt))) {
    return fmt::format("did you mean {}?", homes_of(*other));
  }
  if (table.empty()) return fmt::format("keys go in a table: [{}]", fmt::join(tables(), "], ["));
  return fmt::format("[{}] has {}", table, fmt::join(siblings, ", "));
}

}  // namespace

std::string unknown_key_problem(const std::string& table, const std::string& name) {
  return "unknown key; " + advice_for(table, name);
}

std::string unknown_table_problem(const std::string& table) {
  if (const auto advice = foreign_advice(table)) return "unknown table; " + *advice;
  const std::vector<std::string> known = tables();
  if (const auto nearest = nearest_name(table, known)) {
    return fmt::format("unknown table; did you mean [{}]?", *nearest);
  }
  return fmt::format("unknown table; there are [{}]", fmt::join(known, "], ["));
}

}  // namespace actorpp::dsl
