#include <map>
#include <stdexcept>

#include "dsl/keys.hpp"

namespace actorpp::dsl {

const std::string& meaning_of(const std::string& name) {
  static const std::map<std::string, std::string> meanings = {
      {"model", "The model to train."},
      {"model.source", "A Hugging Face folder or hub name: Llama, Qwen2, Qwen3, GPT-2 or T5."},
      {"model.revision", "A hub branch, tag or commit. A run keeps to the commit it started on."},
      {"model.init", R"("pretrained" loads the source's weights; "random" uses only its config.)"},
      {"model.config", "config.json's own keys: alone a new model, with a source overrides."},
      {"model.lora", "If present, even empty, only LoRA adapters are trained."},
      {"model.lora.rank", "The adapters' rank."},
      {"model.lora.alpha", "An adapter's output is scaled by alpha / rank."},
      {"model.lora.dropout", "Dropout on an adapter's input."},
      {"model.lora.targets", "Names of the linears to adapt. With none, PEFT's for the family."},

      {"data", "The samples. Relative paths are relative to this file."},
      {"data.train", R"(A text, JSONL or Megatron file, a list of them, or "random" tokens.)"},
      {"data.eval", "A file or a list of files to evaluate on."},
      {"data.seq_len", "Tokens in a window of text, and in the longest sample."},
      {"data.shuffle", "false keeps the files' order."},
      {"data.tokenizer", R"("auto" is the source's; or "bytes", a folder or a hub name.)"},
      {"data.chat_template", "A Jinja file, in place of the tokenizer's chat template."},
      {"data.ignore_fields", "Fields of the records, or of their messages, to leave out."},
      {"data.fields", "What the JSONL calls its fields, where the names differ."},
      {"data.fields.text", "The field with a text that is scored whole."},
      {"data.fields.prompt", "The field with the prompt, which is not scored."},
      {"data.fields.completion", "The field with the completion."},
      {"data.fields.messages", "The field with a chat's messages."},
      {"data.fields.input_ids", "The field with the token ids."},
      {"data.fields.labels", "The field with the labels, where -100 is not scored."},

      {"pipeline", "How the model is cut into stages, and the order of their work."},
      {"pipeline.stages", "The workers that a microbatch passes through."},
      {"pipeline.chunks", R"(Microbatches in a step, for each replica. "auto" is 4 x stages.)"},
      {"pipeline.microbatch_size", "The most samples in a microbatch, in place of chunks."},
      {"pipeline.schedule", "gpipe, 1f1b, interleaved, zb-h1, zb-h2, zbv, auto, or a .csv file."},
      {"pipeline.virtual_stages", "Pieces of the model on each stage."},
      {"pipeline.layers", R"("auto" splits by cost; or "even", or the blocks in each piece.)"},
      {"pipeline.recompute", "Recompute activations to save memory: all, or blocks per piece."},
      {"pipeline.device", R"("cpu" or "cuda". "auto" takes the GPUs if there are any.)"},
      {"pipeline.hardware", "What to plan for: a100, h100, h200, b200 or a file. It implies CUDA."},
      {"pipeline.device_map", R"(A device a worker, or devices with blocks: "0:0-3,1:3-12".)"},

      {"parallel", "How each stage is copied and shared among workers."},
      {"parallel.replicas", R"(Data-parallel copies. "auto" is the fewest that fill the ranks.)"},
      {"parallel.collectives", "Sums in a fixed order, or NCCL's or MPI's own collectives."},
      {"parallel.transport", "What carries a GPU's tensors between ranks."},
      {"parallel.tensor", "Workers that share each block's weights."},
      {"parallel.sequence", "Workers that share one sequence, for all_to_all and ring_attn."},
      {"parallel.sequence_mode",
       "How tensor or sequence workers share a sequence; a list for both."},
      {"parallel.zero", "Shard over replicas: 1 optimizer state, 2 gradients too, 3 weights too."},
      {"parallel.expert", "Replicas that divide each layer's experts among them."},
      {"moe", "How a mixture of experts is trained."},
      {"moe.balance",
       R"(How the experts' load is evened out: a loss for each "sample", or a "bias".)"},
      {"moe.coefficient", "The weight of the balancing loss, or the size of the bias's update."},
      {"parallel.zero_group", R"(Replicas that share one set of shards. "auto" is all of them.)"},
      {"parallel.zero_parameters", "Under zero = 3, the share of the parameters that is sharded."},
      {"parallel.prefetch", "Layers whose weights are gathered or uploaded ahead."},
      {"parallel.offload", R"(What lives in the host's memory. "auto" is the least that fits.)"},
      {"parallel.memory_limit", R"(The most that a run may take of each device, as "80GB".)"},

      {"train", "The length of the run, and its steps."},
      {"train.steps", "Steps to train. Give this or epochs."},
      {"train.epochs", "Passes over the data, in place of steps. May be fractional."},
      {"train.batch_size", "Samples in a step over all replicas, whatever the layout."},
      {"train.seed", "For initial weights, shuffling and dropout."},
      {"train.precision", R"("fp32", or "bf16", "fp16" or "fp8" with fp32 master weights.)"},
      {"train.loss_scale", "Where fp16's dynamic loss scale starts."},
      {"train.eval_every", "Steps between evaluations. 0 evaluates only at the end."},
      {"train.threads", "Compute threads for each worker."},

      {"fp8", "How FP8 values are scaled and stored."},
      {"fp8.recipe", "Scale by the last steps' amax, by each tensor's own, or by each block's."},
      {"fp8.format", R"("hybrid" is e4m3 forward and e5m2 for gradients.)"},
      {"fp8.amax_history", "Steps that delayed scaling looks back."},
      {"fp8.communication", R"(true sends FP8 between stages; "all" in collectives too.)"},

      {"optimizer", "The update, and its learning rate."},
      {"optimizer.name", "The algorithm, which computes what torch.optim computes."},
      {"optimizer.lr", "The learning rate after the warm-up."},
      {"optimizer.betas", "AdamW's decay rates of its two averages."},
      {"optimizer.eps", "What AdamW adds to its denominator."},
      {"optimizer.momentum", "SGD's momentum."},
      {"optimizer.weight_decay", "As in torch.optim."},
      {"optimizer.decay_vectors", "Whether parameters of under two dimensions decay too."},
      {"optimizer.clip_norm", "The limit on the whole model's gradient norm. 0 turns it off."},
      {"optimizer.schedule", "The learning rate's course: constant, linear, cosine, step or wsd."},
      {"optimizer.warmup_steps", "Steps over which the learning rate rises from 0."},
      {"optimizer.min_lr", "The learning rate at which a decay ends."},
      {"optimizer.decay_steps",
       "The step at which linear and cosine end; the length of wsd's decay."},
      {"optimizer.step_size", R"(Steps between the decays of the "step" schedule.)"},
      {"optimizer.gamma", R"(The factor of each decay of the "step" schedule.)"},

      {"checkpoint", "What a run resumes from."},
      {"checkpoint.every", "Steps between checkpoints. 0 writes none, even at the end."},
      {"checkpoint.keep", "How many of the newest stay."},

      {"supervisor", "What watches over the ranks."},
      {"supervisor.rebalance", "Whether to move blocks between stages by measured time."},
      {"supervisor.timeout", "Seconds without a heartbeat before a rank is lost."},
      {"supervisor.stall_timeout", "Seconds without progress before a job counts as hung."},

      {"output", "What a run writes."},
      {"output.dir", "The run's folder. Unless set, runs/ and this file's stem."},
      {"output.export", "Whether to write model/, a Hugging Face folder, at the end."},
      {"output.trace", "true, or [first_step, last_step], writes trace.json for Perfetto."},
      {"output.profile",
       "Whether to write operators.json, the time by operator of the traced steps."},
      {"output.ignore_steps", "The first steps of each start, left out of the closing figures."},
      {"output.tensorboard", "Whether to write scalars for TensorBoard too."},
  };
  const auto found = meanings.find(name);
  if (found == meanings.end()) throw std::logic_error(name + " is missing in dsl/meanings.cpp");
  return found->second;
}

}  // namespace actorpp::dsl
