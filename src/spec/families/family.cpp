#include "spec/families/family.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <ranges>

#include "dsl/nearest.hpp"
#include "spec/transformers_model.hpp"

namespace actorpp {

LinearSpec lm_head(const EmbeddingSpec& embedding) {
  return {.inputs = embedding.width,
          .parts = {{"lm_head", embedding.vocabulary, embedding.deviation}},
          .tied = embedding.tied};
}

std::optional<Family> find_family(Config& config, Topology::Backend backend) {
  if (backend == Topology::Backend::Transformers) return std::nullopt;
  const std::string wanted = config.text("model_type", "");
  std::vector<std::string> names;
  for (const Family& family :
       {llama_family(), qwen2_family(), qwen3_family(), mistral_family(), phi3_family(),
        gemma3_family(), qwen3_5_family(), mixtral_family(), qwen3_moe_family(),
        qwen3_5_moe_family(), gpt_oss_family(), deepseek_v3_family(), glm4_moe_family(),
        gpt2_family(), t5_family()}) {
    if (family.model_type == wanted) return family;
    names.push_back(family.model_type);
  }
  const bool native = backend == Topology::Backend::Native;
  if (!wanted.empty() && !native && transformers_describer()) return std::nullopt;
  const std::string problem =
      wanted.empty()
          ? "is missing"
          : fmt::format(
                "\"{}\" is not built in. {}`python -m actorpp` takes the same command, and runs "
                "transformers' own layers{}",
                excerpt(wanted), native ? R"(With model.backend = "auto", )" : "",
                config.has("auto_map") ? ", but never remote code" : "");
  config.refuse("model_type",
                fmt::format("{}; the built-in families are {}", problem, fmt::join(names, ", ")));
}

Nonlinearity read_nonlinearity(const Config& config, const std::string& key,
                               const std::string& name) {
  const std::map<std::string, Nonlinearity> known = {
      {"silu", Nonlinearity::Silu},          {"swish", Nonlinearity::Silu},
      {"relu", Nonlinearity::Relu},          {"gelu", Nonlinearity::GeluErf},
      {"gelu_new", Nonlinearity::GeluTanh},  {"gelu_pytorch_tanh", Nonlinearity::GeluTanh},
      {"gelu_fast", Nonlinearity::GeluTanh},
  };
  if (const auto found = known.find(name); found != known.end()) return found->second;
  config.refuse(key, fmt::format("the activation \"{}\" is not supported; use one of {}", name,
                                 fmt::join(std::views::keys(known), ", ")));
}

void require_multiple(const Config& config, const std::string& total_key, int64_t total,
                      const std::string& parts_key, int64_t parts) {
  if (total % parts == 0) return;
  config.refuse(config.overridden(parts_key) ? parts_key : total_key,
                fmt::format("{} = {} is not a multiple of {} = {}; change one of them", total_key,
                            total, parts_key, parts));
}

std::vector<bool> read_layer_types(Config& config, int blocks, const std::string& other,
                                   const std::function<bool(int block)>& is_other) {
  const std::string key = "layer_types";
  const std::string full = "full_attention";
  const nlohmann::json given = config.value(key);
  const auto is_known = [&](const nlohmann::json& type) { return type == full || type == other; };
  if (!given.is_null()) {
    if (!given.is_array() || given.empty() || !std::ranges::all_of(given, is_known)) {
      config.refuse(key, fmt::format(R"(must be a list of "{}" and "{}")", full, other));
    }
    const bool resized = config.overridden("num_hidden_layers") && !config.overridden(key);
    if (std::ssize(given) != blocks && !resized) {
      config.refuse(key, fmt::format("lists {} layers, and num_hidden_layers is {}; change one",
                                     given.size(), blocks));
    }
  }
  std::vector<bool> others;
  std::vector<std::string> names;
  for (int block = 0; block < blocks; ++block) {
    others.push_back(given.is_null() ? is_other(block) : given[block % given.size()] == other);
    names.push_back(others.back() ? other : full);
  }
  config.set(key, names);
  return others;
}

bool read_tied_head(Config& config, bool fallback, std::optional<bool> separate_head) {
  const std::string key = "tie_word_embeddings";
  const bool tied = config.flag(key, fallback);
  if (!separate_head.value_or(false)) return tied;
  if (tied && config.overridden(key)) {
    config.refuse(key,
                  "the source's head differs from its embedding, and tying would lose it; "
                  "remove this key, or set model.init = \"random\"");
  }
  return false;
}

}  // namespace actorpp
