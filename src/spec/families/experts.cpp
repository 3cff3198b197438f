#include "spec/families/experts.hpp"

#include <fmt/format.h>

namespace actorpp {
namespace {

constexpr int64_t max_experts = 65536;

void read_expert_groups(Config& config, RouterSpec& router) {
  router.groups = config.size("n_group", 1, max_experts);
  require_multiple(config, "n_routed_experts", router.experts, "n_group", router.groups);
  const int64_t members = router.experts / router.groups;
  if (members < 2) {
    config.refuse("n_group",
                  fmt::format("{} leaves a group fewer than the 2 experts that score it; "
                              "lower it, or raise n_routed_experts",
                              router.groups));
  }
  router.top_groups = config.size("topk_group", 1, router.groups);
  if (router.top_k > router.top_groups * members) {
    config.refuse("num_experts_per_tok",
                  fmt::format("{} is more than the {} experts in topk_group groups; lower it, or "
                              "raise topk_group",
                              router.top_k, router.top_groups * members));
  }
}

}  // namespace

MoeSpec read_experts(Config& config, const LlamaModules& model, const ExpertKeys& keys) {
  config.allow_flags({"output_router_logits"});
  config.allow({"router_aux_loss_coef"});
  MoeSpec moe;
  moe.router = {.module = "mlp.gate", .deviation = model.embedding.deviation};
  moe.router.experts = config.size(keys.count_key, keys.count, max_experts);
  config.set_default("num_experts_per_tok", keys.top_k);
  moe.router.top_k = config.size("num_experts_per_tok", keys.top_k, moe.router.experts);
  const int64_t inner = config.size(keys.inner_key, keys.inner);
  moe.experts = {"mlp.experts", model.embedding.width, inner, model.embedding.deviation,
                 model.mlp.nonlinearity};
  moe.experts.published_as = {"mlp.experts.{}.gate_proj.weight", "mlp.experts.{}.up_proj.weight",
                              "mlp.experts.{}.down_proj.weight"};
  return moe;
}

MoeSpec read_deepseek_experts(Config& config, const LlamaModules& model) {
  config.rename("num_local_experts", "n_routed_experts");
  config.require("scoring_func", "sigmoid");
  config.require("topk_method", "noaux_tc");
  config.allow({"aux_loss_alpha", "seq_aux", "ep_size"});
  // The layers for multi-token prediction are left out.
  config.rename("num_mtp_layers", "num_nextn_predict_layers");
  config.allow_integers({"num_nextn_predict_layers"});
  config.set("num_nextn_predict_layers", 0);
  MoeSpec moe =
      read_experts(config, model, {"n_routed_experts", 256, 8, "moe_intermediate_size", 2048});
  moe.router.sigmoid = true;
  moe.router.normalizes = config.flag("norm_topk_prob", true);
  moe.router.scale = config.positive("routed_scaling_factor", 1);
  read_expert_groups(config, moe.router);
  const int64_t shared = config.integer("n_shared_experts", 1, 0, max_width / moe.experts.inner);
  if (shared == 0) return moe;
  moe.shared = gated_mlp("mlp.shared_experts", model.embedding, shared * moe.experts.inner);
  moe.shared->nonlinearity = model.mlp.nonlinearity;
  return moe;
}

int64_t read_dense_blocks(Config& config) {
  config.require("moe_layer_freq", 1);
  return config.integer("first_k_dense_replace", 0, 0, max_blocks);
}

}  // namespace actorpp
