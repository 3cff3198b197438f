#include "actorpp/topology.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "actorpp/error.hpp"
#include "dsl/adapter_config.hpp"
#include "dsl/document.hpp"
#include "dsl/given.hpp"
#include "dsl/keys.hpp"
#include "dsl/model_config.hpp"
#include "dsl/nearest.hpp"
#include "dsl/parallel.hpp"
#include "dsl/toml_text.hpp"
#include "dsl/unknown_key.hpp"

namespace actorpp {
namespace {

/// Notes where each key under `table` was given, and refuses a name that the language lacks.
void locate_keys(const dsl::Document& document, const toml::table& entries,
                 const std::string& table, Topology& topology) {
  const std::vector<std::string> tables = dsl::tables();
  for (const auto& [key, node] : entries) {
    const std::string name(key.str());
    const std::string dotted = (table.empty() ? "" : table + ".") + dsl::toml_key(name);
    topology.origins[dotted] = document.origin(node);
    if (table.starts_with(dsl::config_table)) {
      if (node.is_table()) locate_keys(document, *node.as_table(), dotted, topology);
      continue;
    }
    const dsl::Given given(document, node, excerpt(dotted),
                           fmt::format("a table, with its keys under [{}]", excerpt(dotted)));
    if (std::ranges::find(tables, dotted) != tables.end()) {
      if (!node.is_table()) given.mismatch();
      locate_keys(document, *node.as_table(), dotted, topology);
    } else if (std::ranges::find(dsl::keys(), dotted, &dsl::Key::dotted) == dsl::keys().end()) {
      given.refuse(node.is_table() && table.empty() ? dsl::unknown_table_problem(dotted)
                                                    : dsl::unknown_key_problem(table, name));
    }
  }
}

void check_decay(const Topology& topology) {
  using enum Topology::RateSchedule;
  const Topology::Optimizer& optimizer = topology.optimizer;
  const Topology::RateSchedule schedule = optimizer.schedule;
  if (schedule == Step && optimizer.step_size == 0) {
    topology.refuse("optimizer.schedule",
                    R"("step" needs optimizer.step_size, the steps between decays: 1 or more)");
  }
  if (schedule == Wsd && !optimizer.decay_steps) {
    topology.refuse("optimizer.schedule",
                    R"("wsd" needs optimizer.decay_steps, the last steps, over which it decays)");
  }
  if (optimizer.min_lr > optimizer.lr) {
    topology.refuse("optimizer.min_lr", fmt::format("{} is above optimizer.lr, {}; lower it",
                                                    optimizer.min_lr, optimizer.lr));
  }
  const auto refuse_unused = [&](const char* key) {
    topology.refuse(key, fmt::format(R"(the "{}" schedule has no use for it; set )"
                                     R"(optimizer.schedule to "linear", "cosine" or "wsd")",
                                     schedule == Step ? "step" : "constant"));
  };
  if (optimizer.min_lr > 0 && schedule == Constant) refuse_unused("optimizer.min_lr");
  if (!optimizer.decay_steps || schedule == Wsd) return;
  if (schedule == Constant || schedule == Step) refuse_unused("optimizer.decay_steps");
  if (*optimizer.decay_steps <= optimizer.warmup_steps) {
    topology.refuse("optimizer.decay_steps",
                    fmt::format("the decay would end at step {}, within the {} warmup_steps; it "
                                "counts from the run's start, so raise it",
                                *optimizer.decay_steps, optimizer.warmup_steps));
  }
}

void check_fine_tuning(const Topology& topology) {
  const auto refuse_if = [&](bool wrong, const char* key, const char* problem) {
    if (wrong) topology.refuse(key, problem);
  };
  const Topology::Data& data = topology.data;
  const Topology::Optimizer& optimizer = topology.optimizer;
  const bool muon = optimizer.algorithm == Topology::Algorithm::Muon;
  refuse_if(topology.model.quantize != Topology::Quantize::None && !topology.model.lora,
            "model.quantize",
            "quantized weights are frozen; add [model.lora] to train adapters on them");
  refuse_if(data.eval_fraction > 0 && !data.eval.empty(), "data.eval_fraction",
            "data.eval is given too; remove one of them");
  refuse_if(data.eval_fraction > 0 && data.train.empty(), "data.eval_fraction",
            "holds out a part of data.train; name files there");
  refuse_if(optimizer.warmup_ratio && optimizer.warmup_steps > 0, "optimizer.warmup_ratio",
            "optimizer.warmup_steps is given too; remove one of them");
  refuse_if(!muon && optimizer.adjust_lr != Topology::AdjustLr::Original, "optimizer.adjust_lr",
            R"(only Muon has it; set name = "muon", or remove it)");
  refuse_if(topology.train.objective != Topology::Objective::Dpo &&
                topology.dpo.beta != Topology::Dpo().beta,
            "dpo.beta", R"(has no use; set train.objective = "dpo", or remove it)");
  refuse_if(topology.train.patience > 0 && topology.train.eval_every == 0, "train.patience",
            "counts evaluations; set train.eval_every");
  refuse_if(topology.checkpoint.keep_best && topology.checkpoint.every == 0, "checkpoint.keep_best",
            "checkpoint.every = 0 writes no checkpoint; raise that");
}

/// The keys that the file leaves out are those of the adapter that it starts from.
void complete_from_adapter(Topology& topology) {
  Topology::Model& model = topology.model;
  if (!model.lora || model.lora->source.empty()) return;
  std::optional<Topology::Model> stored;
  const auto adapter = [&]() -> const Topology::Model& {
    if (!stored) stored = dsl::read_adapter_config(model.lora->source);
    return *stored;
  };
  const auto complete = [&](const std::string& name, auto field) {
    if (!topology.origins.contains("model.lora." + name))
      *model.lora.*field = *adapter().lora.*field;
  };
  using Lora = Topology::Lora;
  complete("rank", &Lora::rank);
  complete("alpha", &Lora::alpha);
  complete("dropout", &Lora::dropout);
  complete("targets", &Lora::targets);
  complete("rslora", &Lora::rslora);
  complete("dora", &Lora::dora);
  complete("modules_to_save", &Lora::modules_to_save);
  if (!model.source.empty() || model.config_json != "{}") return;
  model.source = adapter().source;
  if (!topology.origins.contains("model.revision")) model.revision = adapter().revision;
}

void check_combinations(const Topology& topology) {
  const auto given = [&](const char* key) { return topology.origins.contains(key); };
  if (given("train.steps") && given("train.epochs")) {
    topology.refuse("train.epochs", fmt::format("train.steps is given too ({}); remove one of them",
                                                topology.origins.at("train.steps")));
  }
  if (topology.pipeline.chunks && topology.pipeline.microbatch_size) {
    topology.refuse("pipeline.microbatch_size",
                    fmt::format(R"(pipeline.chunks is given too ({}); remove one of them, or set )"
                                R"(chunks = "auto")",
                                topology.origins.at("pipeline.chunks")));
  }
  if (given("model.init") && !topology.model.random_init && topology.model.source.empty()) {
    topology.refuse("model.init", R"("pretrained" needs weights; give model.source, or set )"
                                  R"(init = "random" for a new model)");
  }
  if (topology.model.revision != "main" && topology.model.source.empty()) {
    topology.refuse("model.revision", "needs a hub name in model.source; give one, or remove it");
  }
  const Topology::Optimizer& optimizer = topology.optimizer;
  check_decay(topology);
  if (optimizer.algorithm == Topology::Algorithm::AdamW && optimizer.momentum != 0) {
    topology.refuse("optimizer.momentum",
                    R"(AdamW has none; use optimizer.betas, or set name = "sgd")");
  }
}

}  // namespace

Topology Topology::load(const std::filesystem::path& file,
                        const std::vector<std::string>& overrides) {
  return parse(dsl::read_topology_file(file), file, overrides);
}

Topology Topology::parse(std::string_view text, const std::filesystem::path& file,
                         const std::vector<std::string>& overrides) {
  const dsl::Document document(text, file, overrides);
  Topology topology;
  topology.file = file;
  locate_keys(document, document.root(), "", topology);

  topology.output.dir = std::filesystem::current_path() / "runs" / file.stem();
  topology.model.config_json = dsl::read_model_config(document);
  if (topology.origins.contains("model.lora")) topology.model.lora.emplace();
  for (const dsl::Key& key : dsl::keys()) {
    if (const toml::node* node = document.root().at_path(key.dotted()).node()) {
      key.read(dsl::Given(document, *node, key.dotted(), key.expected), topology);
    }
  }
  complete_from_adapter(topology);
  if (topology.optimizer.algorithm == Algorithm::Muon &&
      !topology.origins.contains("optimizer.momentum")) {
    topology.optimizer.momentum = 0.95;  // torch.optim.Muon's
  }
  check_combinations(topology);
  check_fine_tuning(topology);
  dsl::check_parallel(topology);
  topology.model.random_init |= topology.model.source.empty();
  return topology;
}

void Topology::refuse(const std::string& key, const std::string& problem) const {
  const auto origin = origins.find(key);
  const std::string where = origin == origins.end() ? file.string() : origin->second;
  throw InputError(fmt::format("{}{}{}: {}", where, where.empty() ? "" : ": ", key, problem));
}

}  // namespace actorpp
