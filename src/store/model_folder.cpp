#include "store/model_folder.hpp"

#include <ATen/ops/empty.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <nlohmann/json.hpp>
#include <set>

#include "actorpp/front_end.hpp"
#include "base/text.hpp"
#include "spec/architecture.hpp"
#include "spec/config.hpp"
#include "spec/precision.hpp"
#include "spec/transformers_model.hpp"
#include "store/folder_names.hpp"
#include "store/published_names.hpp"
#include "store/run_folder.hpp"
#include "store/safetensors.hpp"
#include "store/shards.hpp"
#include "store/stored_weight.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr std::array embedding_names = {"model.embed_tokens.weight",
                                        "embed_tokens.weight",
                                        "transformer.wte.weight",
                                        "wte.weight",
                                        "shared.weight",
                                        "encoder.embed_tokens.weight",
                                        "decoder.embed_tokens.weight"};

/// Ends of the names of masks, tables and copies that folders store and transformers ignores.
constexpr std::array ignored_endings = {
    ".attn.bias",          ".attn.masked_bias",
    "rotary_emb.inv_freq", "EncDecAttention.relative_attention_bias.weight",
    "embed_tokens.weight", folder_names::head};

/// Starts of the names of vision and audio towers, and of Qwen's multi-token prediction.
constexpr std::array other_modules = {"vision_tower", "vision_model",          "visual",
                                      "audio_tower",  "multi_modal_projector", "mtp"};

/// For each parameter, the tensors that hold it end to end. They are of one size.
using WeightsByParameter = std::map<std::string, std::vector<StoredWeight>>;

class FolderWeights final : public TensorSource {
 public:
  explicit FolderWeights(WeightsByParameter by_parameter) : tensors_(std::move(by_parameter)) {}

  bool has(const ParameterSpec& parameter, std::string_view slot) const override {
    return slot == weight_slot && tensors_.contains(parameter.name);
  }

  void read(const ParameterSpec& parameter, std::string_view slot, int64_t first,
            const at::Tensor& into) const override {
    TORCH_CHECK(has(parameter, slot), "the model's folder has no ", slot, " for ", parameter.name);
    const std::vector<StoredWeight>& parts = tensors_.at(parameter.name);
    const StoredWeight& stored = parts.front();
    const int64_t each = elements_of(stored.shape());
    const at::Tensor flat = into.view({-1});
    int64_t held = 0;
    for (int64_t start = 0; const StoredWeight& part : parts) {
      const Range both = overlap({start, each}, {first, flat.numel()});
      if (both.count > 0) part.read(both.first - start, flat.narrow(0, held, both.count));
      held += both.count;
      start += each;
    }
    // The rest are the new rows of a grown vocabulary.
    for (int64_t done = held; done < flat.numel();) {
      const int64_t width = stored.shape().back();
      const int64_t column = (first + done) % width;
      const int64_t count = std::min(width - column, flat.numel() - done);
      flat.narrow(0, done, count).copy_(mean_row(stored).narrow(0, column, count));
      done += count;
    }
  }

 private:
  at::Tensor mean_row(const StoredWeight& table) const {
    const std::scoped_lock lock(mutex_);
    at::Tensor& mean = mean_rows_[&table];
    if (mean.defined()) return mean;
    constexpr int64_t block_rows = 64;
    const int64_t rows = table.shape().front();
    const int64_t width = table.shape().back();
    const at::Tensor sum = at::empty({width}, at::kDouble).zero_();
    for (int64_t row = 0; row < rows; row += block_rows) {
      const at::Tensor block = at::empty({std::min(block_rows, rows - row), width}, at::kFloat);
      table.read(row * width, block.view({-1}));
      sum.add_(block.to(at::kDouble).sum(0));
    }
    return mean = sum.div(rows).to(at::kFloat);
  }

  WeightsByParameter tensors_;
  mutable std::mutex mutex_;
  mutable std::map<const StoredWeight*, at::Tensor> mean_rows_;
};

/// Empty if the folder has no safetensors weights. As in transformers, a single file wins.
std::set<fs::path> weight_files(const fs::path& folder) {
  if (fs::exists(fs::symlink_status(folder / folder_names::weights)))
    return {folder / folder_names::weights};
  const fs::path index_path = folder / folder_names::weight_index;
  if (!fs::exists(index_path)) return {};
  std::set<fs::path> files;
  try {
    const json index = json::parse(read_file(index_path));
    for (const json& shard : index.at("weight_map"))
      files.insert(folder / shard.get<std::string>());
  } catch (const json::exception&) {
    refuse_path(index_path, "not JSON with a weight_map of file names. Download or copy it again");
  }
  return files;
}

StoredTensors list_all(const std::set<fs::path>& files) {
  StoredTensors tensors;
  for (const fs::path& file : files) {
    if (!fs::exists(file)) {
      refuse_path(file, "this file of weights is missing. Download or copy it again");
    }
    // Of a tensor that is in two shards, transformers keeps the later one's.
    for (auto& [name, tensor] : list_safetensors(file))
      tensors[language_model_name(name)] = std::move(tensor);
  }
  return tensors;
}

[[noreturn]] void refuse_weightless(const fs::path& folder) {
  if (fs::exists(folder / "pytorch_model.bin") ||
      fs::exists(folder / "pytorch_model.bin.index.json")) {
    refuse_path(folder,
                "its weights are pickles (pytorch_model.bin), and only safetensors are "
                "read. Convert them with transformers: from_pretrained, then save_pretrained");
  }
  refuse_path(folder,
              "no weights here: neither {} nor {}. Add them, or set model.init = "
              "\"random\" to train from the config alone",
              folder_names::weights, folder_names::weight_index);
}

StoredWeight::Block fp8_block_of(const fs::path& folder) {
  const fs::path file = folder / folder_names::config;
  const json config = fs::exists(file) ? read_json_object(file) : json::object();
  for (const char* table : {"", "/text_config"}) {
    const json::json_pointer key(table + std::string("/quantization_config/weight_block_size"));
    if (!config.contains(key) || config[key].is_null()) continue;
    const json& given = config[key];
    const auto is_side = [](const json& side) {
      return side.is_number_integer() && side >= 1 && side <= max_width;
    };
    if (given.is_array() && given.size() == 2 && std::ranges::all_of(given, is_side)) return given;
    refuse_path(file,
                "quantization_config.weight_block_size: must be two sizes, such as [128, 128]");
  }
  return {fp8_block, fp8_block};
}

/// Takes parameters out of a folder's tensors.
struct Unclaimed {
  StoredTensors stored;
  const fs::path& folder;
  std::string_view cure;
  StoredWeight::Block block = {fp8_block, fp8_block};

  /// Whole, or else as the hub has it. Copies under its other names go with it.
  std::vector<StoredWeight> take(const ParameterSpec& parameter, bool may_grow = false) {
    std::vector<std::string> names = parameter.aliases;
    names.insert(names.begin(), parameter.name);
    std::vector<StoredWeight> found;
    for (const std::string& name : names) {
      if (!found.empty()) {
        stored.erase(name);
      } else if (auto weight = take_tensor({name, parameter.shape}, may_grow)) {
        found.push_back(std::move(*weight));
      }
    }
    if (!found.empty()) return found;
    for (const TensorHeading& part : published_tensors(parameter)) {
      auto weight = take_tensor(part, false);
      if (!weight) refuse_path(folder, "the weights lack {}. {}", part.name, cure);
      found.push_back(std::move(*weight));
    }
    return found;
  }

  std::optional<StoredWeight> take_tensor(const TensorHeading& wanted, bool may_grow) {
    std::optional<StoredWeight> weight = StoredWeight::take(stored, wanted.name, block);
    if (!weight) return weight;
    const std::vector<int64_t>& shape = weight->shape();
    const bool grows = may_grow && shape.size() == 2 && shape[0] > 0 &&
                       shape[0] < wanted.shape[0] && shape[1] == wanted.shape[1];
    if (shape != wanted.shape && !grows) {
      refuse_path(weight->file(), "{} has the shape {}, but the model needs {}. {}", wanted.name,
                  shape, wanted.shape, cure);
    }
    return weight;
  }
};

/// Removes the tensors of modules beside the language model, and says which those are.
void leave_out_other_modules(StoredTensors& stored, const fs::path& folder, const Notify& notify) {
  std::vector<std::string> left_out;
  for (const std::string_view module : other_modules) {
    const size_t count = std::erase_if(stored, [&](const auto& entry) {
      const std::string_view name = entry.first;
      return name.substr(name.starts_with("model.") ? name.find('.') + 1 : 0).starts_with(module);
    });
    if (count > 0) left_out.push_back(fmt::format("{} ({})", module, counted(count, "tensor")));
  }
  if (left_out.empty() || !notify) return;
  notify(fmt::format("only the language model of {} is used; left out: {}", folder.string(),
                     fmt::join(left_out, ", ")));
}

/// Stops at the first difference, so only a head that is a stored copy is read whole.
bool same_values(const StoredTensor& left, const StoredTensor& right) {
  if (left.shape != right.shape || !left.is_floating() || !right.is_floating()) return false;
  constexpr int64_t piece_elements = 1 << 15;
  for (int64_t first = 0; first < left.elements; first += piece_elements) {
    const at::Tensor pair =
        at::empty({2, std::min(piece_elements, left.elements - first)}, at::kFloat);
    left.read(first, pair[0]);
    right.read(first, pair[1]);
    if (!pair[0].equal(pair[1])) return false;
  }
  return true;
}

constexpr std::string_view merge_in_peft =
    "Merge it with PEFT's merge_and_unload, and use that model";

void check_adapter_config(const fs::path& folder, const ModelSpec& model, std::string_view cure) {
  const json config = json::parse(read_file(folder / folder_names::adapter_config), nullptr, false);
  const auto is_set = [&](const char* key) {
    return config.contains(key) && !config[key].empty() && config[key] != false;
  };
  // Each of these changes what the same tensors compute.
  for (const char* key :
       {"alpha_pattern", "alora_invocation_tokens", "layer_replication", "layers_to_transform"}) {
    if (is_set(key)) refuse_path(folder, "its {} is not supported. {}", key, merge_in_peft);
  }
  if (const char* key = "init_lora_weights"; is_set(key) && config[key].is_string()) {
    const std::string method = config[key];
    if (method != "gaussian" && method != "eva" && method != "orthogonal") {
      refuse_path(folder, R"(its {} is "{}", which changes the base. {})", key, excerpt(method),
                  merge_in_peft);
    }
  }
  if (!model.lora) return;
  if (!config.contains("lora_alpha") || config["lora_alpha"] != model.lora->alpha) {
    refuse_path(folder, "the adapter was not trained with alpha = {}. {}", model.lora->alpha, cure);
  }
  for (const auto& [key, wanted] :
       {std::pair("use_rslora", model.lora->rslora), {"use_dora", model.lora->dora}}) {
    if (is_set(key) != wanted) refuse_path(folder, "its {} is {}. {}", key, !wanted, cure);
  }
}

/// An adapter's file has a trained table once for each module that it is tied to.
void leave_out_tied_copies(StoredTensors& stored, const fs::path& folder, const ModelSpec& model,
                           const std::string& table) {
  const std::vector<std::string> names = model.architecture->tied_names();
  if (std::ranges::count(names, table) == 0) return;
  const auto own = stored.find(folder_names::in_adapter_file(table));
  for (const std::string& name : names) {
    if (name == table) continue;
    const auto copy = stored.extract(folder_names::in_adapter_file(name));
    if (own != stored.end() && copy && same_values(own->second, copy.mapped())) continue;
    refuse_path(folder, "it has trained {} apart from {}, and the model ties them. {}", name, table,
                merge_in_peft);
  }
}

/// PEFT saves an adapted head's own weight too, perhaps in 16 bits.
void leave_out_base_copies(Unclaimed& unclaimed, const ModelSpec& model, const TensorSource* base) {
  const std::vector<std::string> tied = model.architecture->tied_names();
  for (const ParameterSpec* parameter : model.list_parameters(/*adapters=*/false)) {
    const bool is_tied = std::ranges::count(tied, parameter->name) > 0;
    for (const std::string& name : is_tied ? tied : std::vector{parameter->name}) {
      const std::string module = folder_names::in_adapter_file(name.substr(0, name.rfind('.')));
      if (!name.ends_with(".weight")) continue;
      auto copy = unclaimed.take_tensor({module + ".base_layer.weight", parameter->shape}, false);
      if (!copy || base == nullptr) continue;
      WeightsByParameter one;
      one[parameter->name].push_back(std::move(*copy));
      const auto values = [&](const TensorSource& source) {
        const at::Tensor flat = at::empty({parameter->elements()}, at::kFloat);
        source.read(*parameter, weight_slot, 0, flat);
        return flat;
      };
      if (values(FolderWeights(std::move(one))).allclose(values(*base), 1e-2, 1e-6)) continue;
      refuse_path(unclaimed.folder, "its {} is not the base's. {}", name, merge_in_peft);
    }
  }
}

WeightsByParameter find_adapters(const fs::path& folder, const ModelSpec& model,
                                 const TensorSource* base, bool allows_copies) {
  constexpr std::string_view cure = "Make [model.lora] agree with its adapter_config.json";
  check_adapter_config(folder, model, cure);
  Unclaimed unclaimed{list_all({folder / folder_names::adapter_weights}), folder, cure};
  StoredTensors& stored = unclaimed.stored;
  WeightsByParameter found;
  for (const ParameterSpec* parameter : model.list_parameters(/*adapters=*/true)) {
    const std::string name = folder_names::in_adapter_file(parameter->name);
    if (parameter->saved_with_adapter)
      leave_out_tied_copies(stored, folder, model, parameter->name);
    auto weight = unclaimed.take_tensor({name, parameter->shape}, /*may_grow=*/false);
    if (!weight) refuse_path(folder, "the weights lack {}. {}", parameter->name, cure);
    found[parameter->name].push_back(std::move(*weight));
  }
  if (allows_copies && !stored.empty()) leave_out_base_copies(unclaimed, model, base);
  if (!stored.empty()) {
    refuse_path(folder, "the model has no place for the adapter's {}. {}", stored.begin()->first,
                cure);
  }
  return found;
}

}  // namespace

std::optional<bool> has_separate_head(const fs::path& folder) {
  if (folder.empty()) return std::nullopt;
  const std::set<fs::path> files = weight_files(folder);
  const auto present = [](const fs::path& file) { return fs::exists(file); };
  if (files.empty() || !std::ranges::all_of(files, present)) return std::nullopt;
  const StoredTensors stored = list_all(files);
  if (!stored.contains(folder_names::head)) return false;
  for (const char* embedding : embedding_names) {
    if (stored.contains(embedding))
      return !same_values(stored.at(folder_names::head), stored.at(embedding));
  }
  return false;
}

std::shared_ptr<const TensorSource> open_model_folder(const fs::path& folder,
                                                      const ModelSpec& model, const Notify& notify,
                                                      bool grow_vocabulary) {
  const std::set<fs::path> files = weight_files(folder);
  if (files.empty()) refuse_weightless(folder);
  if (model.transformers) {
    list_all(files);  // refuses one that is missing or damaged
    return model.transformers->open_weights({files.begin(), files.end()}, notify);
  }
  Unclaimed unclaimed{list_all(files), folder,
                      "Make config.json and [model.config] describe these weights, or set "
                      "model.init = \"random\""};
  unclaimed.block = fp8_block_of(folder);
  WeightsByParameter found;
  for (const ParameterSpec* parameter : model.list_parameters(/*adapters=*/false)) {
    const std::string& name = parameter->name;
    const bool by_token =
        name == folder_names::head || std::ranges::count(embedding_names, name) > 0;
    found[name] = unclaimed.take(*parameter, grow_vocabulary && by_token);
    const int64_t rows = found[name].front().shape().front();
    if (by_token && rows < parameter->shape[0] && notify) {
      notify(fmt::format(
          "{} grows from {} to {} rows, which start as the mean of the others{}", name, rows,
          parameter->shape[0],
          parameter->frozen
              ? "; warning: they are frozen, unless model.lora.modules_to_save names them"
              : ""));
    }
  }
  StoredTensors& stored = unclaimed.stored;
  leave_out_other_modules(stored, folder, notify);
  std::erase_if(stored, [](const auto& entry) {
    return std::ranges::any_of(ignored_endings,
                               [&](const char* ending) { return entry.first.ends_with(ending); });
  });
  // Only a warning, as in transformers: a config may drop layers on purpose.
  if (!stored.empty() && notify) {
    notify(
        fmt::format("warning: the config has no place for {} of the tensors in {}, such as {}; "
                    "they are left out",
                    stored.size(), folder.string(), stored.begin()->first));
  }
  return std::make_shared<FolderWeights>(std::move(found));
}

std::shared_ptr<const TensorSource> open_adapter_folder(const fs::path& folder,
                                                        const ModelSpec& model,
                                                        const TensorSource* base) {
  return std::make_shared<FolderWeights>(
      find_adapters(folder, model, base, /*allows_copies=*/base != nullptr));
}

void check_adapter_folder(const fs::path& folder, const ModelSpec& model,
                          const TensorSource* base) {
  find_adapters(folder, model, base, /*allows_copies=*/true);
}

}  // namespace actorpp
