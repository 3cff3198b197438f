#include "report/settings.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "actorpp/error.hpp"
#include "actorpp/topology.hpp"
#include "base/text.hpp"
#include "dsl/model_config.hpp"
#include "dsl/settings.hpp"
#include "protocol/learning_rate.hpp"
#include "spec/precision.hpp"

namespace actorpp::report {
namespace {

std::string model_setting(const Topology::Model& model) {
  if (model.source.empty() && model.config_json == "{}") return "the program's own";
  std::string text = model.source.empty() ? "a new model" : model.source;
  if (model.revision != "main") text += " at " + model.revision;
  text += model.random_init ? ", from random weights" : ", pretrained";
  const char* separator = "; ";
  for (const auto& [key, value] : dsl::model_config_texts(model.config_json)) {
    text += fmt::format("{}{} = {}", separator, key, value);
    separator = ", ";
  }
  return text;
}

std::string adapter_setting(const std::optional<Topology::Lora>& lora) {
  if (!lora) return "none: all weights are trained";
  return fmt::format("{}{} of rank {}, alpha {}, dropout {}, on {}", lora->rslora ? "rs" : "",
                     lora->dora ? "DoRA" : "LoRA", lora->rank, lora->alpha, lora->dropout,
                     lora->targets.empty() ? "PEFT's default linears"
                                           : fmt::format("{}", fmt::join(lora->targets, ", ")));
}

std::string files_setting(const std::vector<std::filesystem::path>& files) {
  if (files.empty()) return "the program's own";
  constexpr size_t most_files = 8;
  std::string text;
  for (size_t index = 0; index < std::min(files.size(), most_files); ++index) {
    text += (index > 0 ? ", " : "") + files[index].string();
  }
  return files.size() > most_files ? fmt::format("{} and {} more", text, files.size() - most_files)
                                   : text;
}

std::string optimizer_setting(const Topology& topology) {
  const auto word = [&](const std::string& key) {
    std::string text = value_text(topology, key);
    std::erase(text, '"');
    return text;
  };
  const Topology::Optimizer& optimizer = topology.optimizer;
  return fmt::format("{}, learning rate {}, {} schedule, {}, weight decay {}, {}",
                     word("optimizer.name"), optimizer.lr, word("optimizer.schedule"),
                     counted(warmup_steps(optimizer, topology.train.steps), "warm-up step"),
                     optimizer.weight_decay,
                     optimizer.clip_norm > 0
                         ? fmt::format("norm clipped at {}", optimizer.clip_norm)
                         : "no clipping");
}

std::vector<Setting> settings_of(const Topology& topology) {
  std::vector<Setting> settings = {
      {"model", model_setting(topology.model)},
      {"adapter", adapter_setting(topology.model.lora)},
      {"data", topology.data.random ? "random tokens" : files_setting(topology.data.train)}};
  if (!topology.data.eval.empty()) settings.push_back({"eval", files_setting(topology.data.eval)});
  settings.push_back(
      {"steps", fmt::format("{}, each with {} of at most {}; seed {}", topology.train.steps,
                            counted(topology.train.batch_size, "sample"),
                            counted(topology.data.seq_len, "token"), topology.train.seed)});
  settings.push_back({"optimizer", optimizer_setting(topology)});
  settings.push_back({"precision", std::string(precision_name(topology.train.precision))});
  if (topology.model.quantize == Topology::Quantize::Nf4) settings.back().value += " on nf4";
  if (topology.train.objective == Topology::Objective::Dpo) {
    settings.push_back({"objective", fmt::format("DPO with beta {}", topology.dpo.beta)});
  }
  return settings;
}

}  // namespace

std::vector<Setting> read_settings(const std::filesystem::path& run_dir) {
  const std::filesystem::path file = run_dir / "resolved.toml";
  if (!std::filesystem::exists(file)) return {};
  try {
    return settings_of(Topology::load(file));
  } catch (const InputError& error) {
    // The curves do not depend on it.
    return {{"unknown", error.what()}};
  }
}

}  // namespace actorpp::report
