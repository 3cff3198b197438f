#include "runtime/run_inputs.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/range.hpp"
#include "data/cache.hpp"
#include "data/hub.hpp"
#include "device/failure.hpp"
#include "spec/config.hpp"
#include "store/export_record.hpp"
#include "store/files.hpp"
#include "store/folder_names.hpp"
#include "store/run_folder.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

/// The folder or hub name that data.tokenizer means, or "bytes".
std::string tokenizer_name(const Topology& topology) {
  if (tokenizes_as_bytes(topology)) return "bytes";
  return topology.data.tokenizer == "auto" ? topology.model.source : topology.data.tokenizer;
}

bool has_foreign_tokenizer(const Topology& topology) {
  return tokenizer_name(topology) != topology.model.source;
}

/// The tokenizer's folder as the topology names it.
fs::path named_tokenizer(const Topology& topology, fs::path model_folder, const Notify& notify) {
  if (model_folder.empty() && topology.data.tokenizer == "auto") {
    model_folder = fetch_model(topology, Fetch::Config, notify);
  }
  return fetch_tokenizer(topology, model_folder, notify);
}

std::set<int64_t> eos_tokens_in(const json& generation, const ModelSpec& model) {
  std::set<int64_t> tokens;
  for (const json& id : generation.value("eos_token_id", json())) {
    if (id.is_number_integer() && id >= 0 && id < model.vocab_size)
      tokens.insert(id.get<int64_t>());
  }
  return tokens;
}

/// Whether transformers would load another model from model.source than the one that is trained.
bool changes_source(const Topology& topology, const fs::path& model_folder) {
  if (topology.model.random_init) return true;
  const json source =
      model_folder.empty() ? json::object() : read_json_object(model_folder / folder_names::config);
  const json overrides = json::parse(topology.model.config_json);
  return std::ranges::any_of(overrides.items(), [&](const auto& item) {
    const std::string& key = item.key();
    const bool only_in_training =
        key.find("drop") != key.npos || key.starts_with("initializer") || key == "use_cache";
    return !only_in_training && source.value(key, json()) != item.value();
  });
}

/// None unless model.source is a folder whose weights are loaded.
std::vector<fs::path> local_weight_files(const Topology& topology) {
  const fs::path folder = topology.model.source;
  if (topology.model.random_init || is_hub_name(folder) || !holds_model(folder)) return {};
  std::vector<fs::path> files;
  for (const fs::path& path : std::set<fs::path>(fs::directory_iterator(folder), {})) {
    if (path.extension() == ".safetensors" && path.filename().string().starts_with("model")) {
      files.push_back(path);
    }
  }
  return files;
}

/// A hash of a local model.source's config and samples of its weights, or else 0.
uint64_t base_identity(const Topology& topology) {
  constexpr int64_t samples = 512;
  constexpr int64_t sample_bytes = 4096;
  const std::vector<fs::path> files = local_weight_files(topology);
  if (files.empty()) return 0;
  RunningDigest digest;
  digest.add(read_json_object(files.front().parent_path() / folder_names::config).dump());
  for (const fs::path& path : files) {
    const InputFile file(path);
    for (int64_t sample = 0; sample < samples; ++sample) {
      const Range range = split_range(file.size(), sample, samples);
      digest.add(file.read_string(range.first, std::min(range.count, sample_bytes)));
    }
  }
  return digest.value();
}

/// A hash of all those weights, or else empty. The first time costs as much as loading them.
std::string base_digest(const Topology& topology, const Notify& notify) {
  const std::vector<fs::path> files = local_weight_files(topology);
  RunningDigest digest;
  for (const fs::path& file : files) {
    digest.add(data::remembered_digest(file, notify ? notify : [](const std::string&) {}));
  }
  return files.empty() ? "" : fmt::format("{:016x}", digest.value());
}

void warn_if_template_changed(const fs::path& file, const Companions& kept, const Notify& notify) {
  const auto stored = kept.find("chat_template.jinja");
  if (file.empty() || !fs::exists(file) || stored == kept.end()) return;
  std::string text = read_file(file);
  std::erase(text, '\r');
  if (text == stored->second || text == "\xEF\xBB\xBF" + stored->second) return;
  notify(fmt::format("warning: {} has changed, and the run keeps the template that it started with",
                     file.string()));
}

/// Older releases stored a tokenizer's files without the config.json that may choose its class,
/// and had that file in the cache's key.
SavedTokenizer save_unrecorded(const Topology& topology, const ModelSpec& model,
                               const fs::path& stored, uint64_t& identity) {
  fs::path source;
  failure_in([&] { source = named_tokenizer(topology, {}, {}); });  // it need not be there
  const fs::path config = source.empty() ? source : source / folder_names::config;
  identity = tokenizer_identity(stored, config);
  if (identity == tokenizer_identity(source, config)) {
    return save_tokenizer(topology, source, model.family);
  }
  return save_tokenizer(topology, stored, model.family,
                        has_foreign_tokenizer(topology) ? "" : model.family);
}

}  // namespace

RunInputs::RunInputs(const Topology& topology, const ModelSpec& model, const fs::path& model_folder,
                     const StoredRun& stored, bool reread, const Notify& notify)
    : stop_tokens_(model.eos_tokens) {
  const PinnedInputs& pinned = stored.inputs;
  const bool trained = !stored.folder.empty();
  const bool recorded = trained && pinned.recorded();
  if (recorded || (trained && stored.topology)) tokenization.conversion = pinned.conversion;
  if (recorded) tokenization.template_date = pinned.template_date;
  own_base_ = recorded ? pinned.own_base : changes_source(topology, model_folder);
  source_dtype_ = trained && stored.topology ? pinned.source_dtype : model.source_dtype;
  const uint64_t base = base_identity(topology);
  base_identity_ = trained && pinned.base_identity != 0 ? pinned.base_identity : base;
  const bool needs_source = model.lora || topology.train.objective == Topology::Objective::Dpo;
  const std::string digest = needs_source ? base_digest(topology, notify) : "";
  base_digest_ = trained && !pinned.base_digest.empty() ? pinned.base_digest : digest;
  source_has_changed_ =
      (base != 0 && base != base_identity_) || (!digest.empty() && digest != base_digest_);
  if (!trained && topology.model.quantize == Topology::Quantize::Nf4 && model.experts > 0 &&
      notify) {
    notify(
        "warning: bitsandbytes leaves experts unquantized, and this run does not, so only "
        "`actorpp export --merge-lora` gives its loss in transformers");
  }
  if (source_has_changed_ && model.lora) {
    if (stored.is_checkpoint ? stored.omits_base : !own_base_) {
      topology.refuse(
          "model.source",
          fmt::format("{} has changed since the adapter in {} was trained on it; restore it",
                      topology.model.source, stored.folder.string()));
    }
    own_base_ = true;
  }

  const std::string name = tokenizer_name(topology);
  const fs::path& chat_template = topology.data.chat_template;
  reread = reread && tokenization.conversion == newest_conversion;
  const bool same_files = trained && !(reread && !is_hub_name(name) && has_tokenizer(name)) &&
                          (stored.topology ? name == tokenizer_name(*stored.topology)
                                           : topology.data.tokenizer == "auto");
  const bool same_template =
      chat_template == (stored.topology ? stored.topology->data.chat_template : "") &&
      !(reread && fs::exists(chat_template));
  const bool kept = same_files && same_template && recorded;
  const fs::path files = name != "bytes" && has_tokenizer(stored.folder) ? stored.folder : "";

  SavedTokenizer saved{files};
  if (kept) {
    tokenization.first_identity = pinned.tokenizer_identity;
  } else if (!same_files || (chat_template.empty() && !same_template)) {
    saved = save_tokenizer(topology, named_tokenizer(topology, trained ? "" : model_folder, notify),
                           model.family);
  } else if (same_template && stored.topology && !files.empty()) {
    saved = save_unrecorded(topology, model, files, tokenization.first_identity);
  } else {
    saved = save_tokenizer(topology, files, model.family);
  }
  tokenization.folder = saved.folder;
  tokenizer_problem = saved.problem;
  companions_ = read_companions(saved.folder);
  if (kept) warn_if_template_changed(chat_template, companions_, notify);

  companions_.erase(generation_config);
  if (const fs::path& from = trained ? stored.folder : model_folder;
      !from.empty() && fs::exists(from / generation_config)) {
    companions_[generation_config] = read_file(from / generation_config);
    const std::set<int64_t> taught =
        eos_tokens_in(read_json_object(from / generation_config), model);
    if (recorded && !taught.empty()) stop_tokens_.assign(taught.begin(), taught.end());
  }
  if (!kept) align_with_tokenizer(topology, model, saved.special_tokens_json);
}

// As transformers' Trainer does, but another tokenizer's ordinary token must not end a text.
void RunInputs::align_with_tokenizer(const Topology& topology, const ModelSpec& model,
                                     const std::string& special_tokens_json) {
  const json special = json::parse(special_tokens_json);
  const auto id_of = [&](const char* key) {
    const json id = special.value(key, json());
    return id.is_number() && id < model.vocab_size ? std::optional(id.get<int64_t>())
                                                   : std::nullopt;
  };
  if (!special.empty() && has_foreign_tokenizer(topology)) {
    if (!json::parse(topology.model.config_json).contains("eos_token_id")) {
      const std::set<int64_t> added = special["added_tokens"];
      std::erase_if(stop_tokens_, [&](int64_t token) { return !added.contains(token); });
    }
    for (const char* key : {"bos_token_id", "pad_token_id"}) {
      if (const auto id = id_of(key)) other_tokens_[key] = *id;
    }
  }
  if (const auto eos = id_of("eos_token_id")) add_stop_tokens({*eos});
}

void RunInputs::add_stop_tokens(const std::vector<int64_t>& tokens) {
  for (const int64_t token : tokens) {
    if (std::ranges::count(stop_tokens_, token) == 0) stop_tokens_.push_back(token);
  }
}

std::string RunInputs::source_identity(const Topology& topology) const {
  if (topology.model.random_init) return "random";
  if (base_identity_ == 0) return topology.model.source + "@" + topology.model.revision;
  return base_digest_.empty() ? base_digest(topology, {}) : base_digest_;
}

ExportSources RunInputs::export_sources(const Topology& topology, const ModelSpec& model) const {
  const std::set<int64_t> stops(stop_tokens_.begin(), stop_tokens_.end());
  const bool stops_differ = stops != std::set(model.eos_tokens.begin(), model.eos_tokens.end());
  const Topology::Model& source = topology.model;
  ExportSources sources{
      .base_model = source.source,
      .base_revision = source.revision != "main" ? source.revision : "",
      .companions = companions_,
      // PEFT generates with the base's generation config, and never reads the adapter's.
      .inputs = {tokenization.conversion, tokenization.template_date, asked_revision,
                 model.lora && (own_base_ || stops_differ),
                 tokenization.conversion == 1 ? tokenization.first_identity : 0, base_identity_,
                 source_dtype_, source.quantize == Topology::Quantize::Nf4, base_digest_}};
  const std::optional<at::ScalarType> type = export_type(topology.output.dtype, source_dtype_);
  if (!type) {
    topology.refuse("output.dtype",
                    R"(an older release started this run, and did not record the "source"'s )"
                    R"(type; name it, as "bfloat16")");
  }
  sources.type = *type;

  const auto file = companions_.find(generation_config);
  json generation = json::object();
  if (file != companions_.end()) {
    generation = json::parse(file->second);
    if (eos_tokens_in(generation, model) == stops) return sources;
  } else if (!stops_differ) {
    return sources;
  } else {
    const json config = json::parse(model.config_json);
    for (const char* key : {"bos_token_id", "pad_token_id", "decoder_start_token_id"}) {
      if (config.contains(key)) generation[key] = config[key];
    }
  }
  generation.update(other_tokens_);
  generation.erase("_from_model_config");  // or transformers may make it again from config.json
  generation["eos_token_id"] = stops.size() == 1 ? json(*stops.begin()) : json(stop_tokens_);
  if (stops.empty()) generation["eos_token_id"] = nullptr;
  sources.companions[generation_config] = generation.dump(2) + "\n";
  return sources;
}

}  // namespace actorpp
