#include "data/hub.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "data/python.hpp"
#include "store/companions.hpp"
#include "store/folder_names.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> tokenizer_patterns() {
  std::vector<std::string> patterns(tokenizer_files.begin(), tokenizer_files.end());
  patterns.push_back(fmt::format("{}/*.jinja", template_folder));
  return patterns;
}

/// The folder that `source` names, after a download if it is a hub name. `key` is where the
/// topology gave it.
fs::path fetch(const Topology& topology, const std::string& key, const std::string& source,
               const std::string& revision, std::vector<std::string> patterns, bool weights,
               const Notify& notify) {
  if (!is_hub_name(source)) {
    std::error_code error;
    if (fs::is_directory(source, error)) return source;
    topology.refuse(key, fmt::format("there is no folder {}; give a Hugging Face folder, or a hub "
                                     R"(name such as "openai-community/gpt2")",
                                     source));
  }
  patterns.emplace_back(folder_names::config);
  const nlohmann::json reply = data::Python(notify).call({{"do", "download"},
                                                          {"name", source},
                                                          {"revision", revision},
                                                          {"patterns", patterns},
                                                          {"weights", weights}});
  if (reply.contains("error")) topology.refuse(key, reply["error"]);
  return reply["folder"].get<std::string>();
}

}  // namespace

bool is_hub_name(const std::string& source) {
  return !source.empty() && !fs::path(source).is_absolute();
}

bool has_tokenizer(const fs::path& folder) {
  return !folder.empty() &&
         std::ranges::any_of(std::initializer_list{"tokenizer.json", "vocab.json",
                                                   "tokenizer.model", "spiece.model"},
                             [&](const char* name) { return fs::exists(folder / name); });
}

bool tokenizes_as_bytes(const Topology& topology) {
  const std::string& name = topology.data.tokenizer;
  return name == "bytes" || (name == "auto" && topology.model.source.empty());
}

fs::path fetch_model(const Topology& topology, Fetch what, const Notify& notify) {
  const Topology::Model& model = topology.model;
  if (model.source.empty()) return {};
  if (!is_hub_name(model.source) && model.revision != "main") {
    topology.refuse(
        "model.revision",
        fmt::format("{} is a folder, and only a hub name has revisions; remove this key",
                    model.source));
  }
  std::vector<std::string> patterns;
  if (topology.data.tokenizer == "auto" || topology.data.tokenizer == model.source) {
    patterns = tokenizer_patterns();
  }
  patterns.insert(patterns.end(), {generation_config, folder_names::adapter_config});
  fs::path folder = fetch(topology, "model.source", model.source, model.revision, patterns,
                          what == Fetch::Everything && !model.random_init, notify);
  // transformers would apply it, even beside a whole model.
  if (fs::exists(folder / folder_names::adapter_config) && !model.random_init) {
    topology.refuse(
        "model.source",
        fmt::format("{} holds a PEFT adapter ({}), and this key names a whole model; name it in "
                    "model.lora.source to train it on, or merge it with `actorpp export FOLDER "
                    "merged --merge-lora`",
                    model.source, folder_names::adapter_config));
  }
  if (is_hub_name(model.source) && !fs::exists(folder / folder_names::config)) {
    topology.refuse("model.source",
                    model.source + " has no config.json; name a model in transformers' format");
  }
  return folder;
}

fs::path fetch_tokenizer(const Topology& topology, const fs::path& model_folder,
                         const Notify& notify) {
  if (tokenizes_as_bytes(topology)) return {};
  const std::string& name = topology.data.tokenizer;
  if (name == "auto") return has_tokenizer(model_folder) ? model_folder : fs::path();
  const std::string revision = name == topology.model.source ? topology.model.revision : "main";
  fs::path folder =
      fetch(topology, "data.tokenizer", name, revision, tokenizer_patterns(), false, notify);
  if (!has_tokenizer(folder)) {
    topology.refuse("data.tokenizer",
                    name + " has no tokenizer.json; name a tokenizer's folder or hub name");
  }
  return folder;
}

}  // namespace actorpp
