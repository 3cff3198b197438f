#include "store/model_export.hpp"

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <set>

#include "actorpp/error.hpp"
#include "spec/architecture.hpp"
#include "spec/lora.hpp"
#include "spec/transformers_model.hpp"
#include "store/export_record.hpp"
#include "store/folder_names.hpp"
#include "store/manifest.hpp"
#include "store/published_names.hpp"
#include "store/safetensors.hpp"
#include "store/slice_files.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Parameters = std::vector<const ParameterSpec*>;

constexpr const char* parts_folder = "parts";
constexpr const char* slices_folder = "slices";

/// A link to a folder on another disk stays a link, and its target is replaced.
fs::path link_target(const fs::path& folder) { return fs::weakly_canonical(fs::absolute(folder)); }

void write_json(const fs::path& path, const json& value) {
  write_file(path, value.dump(2, ' ', false, json::error_handler_t::replace) + "\n");
}

json model_config(const ModelSpec& model, const ExportSources& sources) {
  const Companions& companions = sources.companions;
  json config = json::parse(model.config_json);
  config["dtype"] = sources.type == at::kFloat  ? "float32"
                    : sources.type == at::kHalf ? "float16"
                                                : "bfloat16";
  if (config.contains("torch_dtype"))
    config["torch_dtype"] = config["dtype"];  // transformers 4's name
  // transformers refuses a Llama's above 1, and trained weights have no use for it.
  if (config.contains("initializer_range") && config["initializer_range"] > 1) {
    config.erase("initializer_range");
  }
  // Some servers read only this file.
  if (const auto file = companions.find(generation_config); file != companions.end()) {
    const json generation = json::parse(file->second, nullptr, false);
    if (generation.contains("eos_token_id")) config["eos_token_id"] = generation["eos_token_id"];
  }
  return config;
}

json adapter_config(const ModelSpec& model, const std::string& base, const std::string& revision) {
  const Topology::Lora& lora = *model.lora;
  const bool whole_alpha = lora.alpha == std::floor(lora.alpha) && std::abs(lora.alpha) < 1e15;
  json config = {{"peft_type", "LORA"},
                 {"task_type", model.encoder_decoder ? "SEQ_2_SEQ_LM" : "CAUSAL_LM"},
                 {"base_model_name_or_path", base.empty() ? json() : json(base)},
                 {"revision", revision.empty() ? json() : json(revision)},
                 {"r", lora.rank},
                 {"lora_alpha", whole_alpha ? json(std::llround(lora.alpha)) : json(lora.alpha)},
                 {"lora_dropout", lora.dropout},
                 {"target_modules", json::array()},
                 {"fan_in_fan_out", model.transposed_linears},
                 {"bias", "none"},
                 {"inference_mode", true}};
  for (const std::string& target : lora.targets) {
    config[targets_experts(target) ? "target_parameters" : "target_modules"].push_back(target);
  }
  if (lora.rslora) config["use_rslora"] = true;
  if (lora.dora) config["use_dora"] = true;
  if (!lora.modules_to_save.empty()) config["modules_to_save"] = lora.modules_to_save;
  return config;
}

/// How the weights of a model or of an adapter are named and stored.
struct Encoding {
  bool adapter = false;
  at::ScalarType type = at::kFloat;

  std::vector<TensorHeading> headings(const ParameterSpec& parameter) const {
    std::vector<TensorHeading> all = published_tensors(parameter);
    if (adapter) all = {{folder_names::in_adapter_file(parameter.name), parameter.whole_shape()}};
    for (TensorHeading& heading : all) heading.type = type_of(parameter);
    return all;
  }
  // 16 bits would lose an integer, or the steps of a router's bias, which the hub has in fp32 too.
  at::ScalarType type_of(const ParameterSpec& parameter) const {
    return parameter.buffer || parameter.name.ends_with(RouterSpec().choice_bias()) ? at::kFloat
                                                                                    : type;
  }
  int64_t bytes(const ParameterSpec& parameter) const {
    return parameter.elements() * static_cast<int64_t>(c10::elementSize(type_of(parameter)));
  }
};

/// Writes files of at most `file_bytes`, or of one tensor. `values` gives the tensor at a place.
void write_parts(const fs::path& staged, const std::string& writer, const Parameters& parameters,
                 Encoding encoding, int64_t file_bytes,
                 const std::function<at::Tensor(size_t)>& values) {
  for (size_t first = 0, end = 0; first < parameters.size(); first = end) {
    std::vector<TensorHeading> headings;
    for (int64_t bytes = 0; end < parameters.size(); ++end) {
      bytes += encoding.bytes(*parameters[end]);
      if (end > first && bytes > file_bytes) break;
      std::ranges::move(encoding.headings(*parameters[end]), std::back_inserter(headings));
    }
    SafetensorsWriter file(staged / parts_folder / fmt::format("{}-{:07}", writer, first),
                           headings);
    for (size_t place = first; place < end; ++place) file.append(values(place));
    file.finish();
  }
}

/// Holds one tensor at a time.
void copy_to_parts(const fs::path& staged, const std::string& writer, const Parameters& parameters,
                   const TensorSource& weights, Encoding encoding, int64_t file_bytes) {
  write_parts(staged, writer, parameters, encoding, file_bytes, [&](size_t place) {
    at::Tensor values = at::empty({parameters[place]->elements()}, at::kFloat);
    weights.read(*parameters[place], weight_slot, 0, values);
    return values;
  });
}

void join_parts(const std::set<fs::path>& parts, const StoredTensors& tensors, const fs::path& to) {
  if (parts.size() == 1 && list_safetensors(*parts.begin()).size() == tensors.size())
    return rename_durably(*parts.begin(), to);
  std::vector<TensorHeading> headings;
  for (const auto& [name, tensor] : tensors)
    headings.push_back({name, tensor.shape, tensor.type()});
  SafetensorsWriter writer(to, headings);
  for (const auto& [name, tensor] : tensors) writer.append(tensor);
  writer.finish();
}

void index_parts(const std::set<fs::path>& parts, const StoredTensors& tensors, int64_t bytes,
                 const fs::path& staged) {
  std::map<fs::path, std::string> shards;
  for (const fs::path& part : parts) {
    const auto shard =
        fmt::format("model-{:05}-of-{:05}.safetensors", shards.size() + 1, parts.size());
    rename_durably(part, staged / shard);
    shards[part] = shard;
  }
  json index = {{"metadata", {{"total_size", bytes}}}};
  for (const auto& [name, tensor] : tensors) index["weight_map"][name] = shards.at(tensor.file);
  write_json(staged / folder_names::weight_index, index);
}

/// Replaces the parts by one for each layer, with the tensors that the hub's checkpoints have.
void publish_parts(const ModelSpec& model, std::set<fs::path>& parts, StoredTensors& tensors) {
  const fs::path folder = parts.begin()->parent_path();
  const StoredTensors trained = std::exchange(tensors, {});
  parts.clear();
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    TransformersModel::Tensors weights;
    for (const int bucket : model.layers[layer].buckets) {
      if (model.buckets[bucket].layers.front() != layer) continue;
      for (const ParameterSpec& parameter : model.buckets[bucket].tensors()) {
        const StoredTensor& stored = trained.at(parameter.name);
        const at::Tensor values = at::empty(stored.shape, at::kFloat);
        stored.read(0, values.view({-1}));
        weights[parameter.name] = values.to(stored.type());
      }
    }
    if (weights.empty()) continue;
    weights = model.transformers->publisher()(weights);
    std::vector<TensorHeading> headings;
    for (const auto& [name, values] : weights) {
      headings.push_back({name, values.sizes().vec(), values.scalar_type()});
    }
    const fs::path part = *parts.insert(folder / fmt::format("published-{:05}", layer)).first;
    SafetensorsWriter file(part, headings);
    for (const auto& [name, values] : weights) file.append(values.to(at::kFloat).flatten());
    file.finish();
    tensors.merge(list_safetensors(part));
  }
}

/// Turns the parts in `staged` into the files of weights that transformers or PEFT read.
void assemble_weights(const fs::path& staged, const ModelSpec& model, Encoding encoding,
                      int64_t file_bytes) {
  const bool adapters = encoding.adapter;
  const Parameters parameters = model.list_parameters(adapters);
  std::error_code absent;
  std::set<fs::path> parts(fs::directory_iterator(staged / parts_folder, absent), {});
  StoredTensors tensors;
  for (const fs::path& part : parts) {
    StoredTensors repeated = list_safetensors(part);
    tensors.merge(repeated);
    TORCH_CHECK(repeated.empty(), "two parts of an export hold ", repeated.begin()->first);
  }
  int64_t bytes = 0;
  for (const ParameterSpec* parameter : parameters) {
    if (!tensors.contains(encoding.headings(*parameter).front().name)) {
      throw RunError(
          fmt::format("cannot write {}: no part holds {}. Every node must see the same output.dir",
                      staged.string(), parameter->name));
    }
    bytes += encoding.bytes(*parameter);
    if (!adapters || !parameter->saved_with_adapter) continue;
    // PEFT unties a tied table, and loads a copy for each of its modules.
    const std::vector<std::string> tied = model.architecture->tied_names();
    if (std::ranges::count(tied, parameter->name) == 0) continue;
    for (const std::string& name : tied) {
      tensors.emplace(folder_names::in_adapter_file(name),
                      tensors.at(encoding.headings(*parameter).front().name));
    }
  }
  if (model.transformers && model.transformers->publisher()) publish_parts(model, parts, tensors);
  if (adapters || bytes <= file_bytes) {
    join_parts(parts, tensors,
               staged / (adapters ? folder_names::adapter_weights : folder_names::weights));
  } else {
    index_parts(parts, tensors, bytes, staged);
  }
  for (const char* used : {parts_folder, slices_folder}) discard_folder(staged / used);
}

/// Completes `staged`, which is to become `folder`.
void assemble(const fs::path& staged, const fs::path& folder, const ModelSpec& model,
              const ExportSources& sources, int64_t step, int64_t file_bytes) {
  assemble_weights(staged, model, {model.lora.has_value(), sources.type}, file_bytes);
  write_companions(sources.companions, staged);
  if (!model.lora) {
    write_json(staged / folder_names::config, model_config(model, sources));
  } else if (!sources.inputs.own_base) {
    write_json(staged / folder_names::adapter_config,
               adapter_config(model, sources.base_model, sources.base_revision));
  } else {
    const fs::path base = staged / folder_names::base;
    const Encoding plain{.type = sources.type};
    copy_to_parts(base, "base", model.list_parameters(false), *sources.frozen, plain, file_bytes);
    assemble_weights(base, model, plain, file_bytes);
    write_json(base / folder_names::config, model_config(model, sources));
    if (const auto file = sources.companions.find(generation_config);
        file != sources.companions.end()) {
      write_companions({*file}, base);
    }
    sync_folder(base);
    write_json(staged / folder_names::adapter_config,
               adapter_config(model, folder / folder_names::base, ""));
  }
  write_export_record(staged, step, sources.inputs);
}

[[noreturn]] void refuse_to_overwrite(const fs::path& folder) {
  refuse_path(folder, "an export overwrites nothing. Name a new folder, or an empty one");
}

/// Fills an existing folder and does not replace it: it may be a mount point or working directory.
void move_into(const fs::path& staged, const fs::path& folder, const char* config) {
  // A lock: only one process can make this folder, and a later one finds `folder` not empty.
  const fs::path claim = staging_path(folder / "claimed");
  if (!fs::create_directory(claim)) refuse_to_overwrite(folder);
  const std::shared_ptr<void> release(nullptr, [&](void*) { discard_folder(claim); });
  require_empty_folder(folder);
  // Nothing loads the folder until its config is there.
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(staged), {})) {
    if (file.filename() != config) rename_durably(file, folder / file.filename());
  }
  rename_durably(staged / config, folder / config);
}

void move_to(const fs::path& staged, const fs::path& folder) {
  std::error_code error;
  fs::rename(staged, folder, error);
  if (error && fs::exists(folder)) refuse_to_overwrite(folder);
  if (error) rename_durably(staged, folder);
  sync_folder(folder.parent_path());
}

}  // namespace

std::optional<at::ScalarType> export_type(Topology::Dtype dtype, const std::string& source_dtype) {
  using enum Topology::Dtype;
  if (dtype == Source && source_dtype.empty()) return {};
  if (dtype == Bfloat16 || (dtype == Source && source_dtype == "bfloat16")) return at::kBFloat16;
  return dtype == Float16 || (dtype == Source && source_dtype == "float16") ? at::kHalf
                                                                            : at::kFloat;
}

void abandon_export(const fs::path& folder, const Notify& notify) {
  abandon_staging(link_target(folder), notify);
  discard_leftovers(link_target(folder).parent_path(), notify);
}

void begin_export(const fs::path& folder, const Notify& notify) {
  abandon_staging(link_target(folder), notify);
  make_folder(staging_path(link_target(folder)));
}

std::string write_export_part(const fs::path& folder, int part, const ModelSpec& model,
                              const std::vector<TensorSlice>& weights, at::ScalarType type,
                              int64_t file_bytes) {
  const fs::path staged = staging_path(link_target(folder));
  Parameters parameters;
  std::vector<at::Tensor> wholes;
  std::vector<TensorSlice> slices;
  for (const TensorSlice& weight : weights) {
    if (model.lora && !weight.parameter->in_adapter_file()) continue;
    if (weight.parameter->shard || weight.values.numel() != weight.parameter->elements()) {
      slices.push_back(weight);
    } else {
      parameters.push_back(weight.parameter);
      wholes.push_back(weight.values);
    }
  }
  write_parts(staged, fmt::format("{:05}", part), parameters, {model.lora.has_value(), type},
              file_bytes, [&](size_t place) { return wholes[place]; });
  if (slices.empty()) return "";
  return receipt_text(
      SliceWriter(staged / slices_folder / fmt::to_string(part), part, slices).finish());
}

void index_export(const fs::path& folder, const std::vector<std::string>& receipts) {
  const fs::path sliced = staging_path(link_target(folder)) / slices_folder;
  write_file(sliced / index_name, index_slices(sliced, parse_receipts(receipts)));
}

void join_export_part(const fs::path& folder, int part, int parts, const ModelSpec& model,
                      at::ScalarType type, int64_t file_bytes) {
  const fs::path staged = staging_path(link_target(folder));
  const fs::path sliced = staged / slices_folder;
  Parameters parameters = model.list_parameters(model.lora.has_value());
  Shapes shapes;
  for (const ParameterSpec* parameter : parameters) shapes[parameter->name] = parameter->shape;
  const auto slices = open_indexed_slices(
      sliced / index_name, std::move(shapes),
      [&](PartLocation location) { return sliced / fmt::to_string(location.part); });
  std::erase_if(parameters, [&](const auto* one) { return !slices->has(*one, weight_slot); });

  // Each tensor goes to the part in whose share of all the elements it starts.
  int64_t total = 0;
  for (const ParameterSpec* parameter : parameters) total += parameter->elements();
  const Range share = split_range(total, part, parts);
  Parameters own;
  for (int64_t first = 0; const ParameterSpec* parameter : parameters) {
    if (first >= share.first && first < share.first + share.count) own.push_back(parameter);
    first += parameter->elements();
  }
  copy_to_parts(staged, fmt::format("joined-{:05}", part), own, *slices,
                {model.lora.has_value(), type}, file_bytes);
}

void finish_export(const fs::path& folder, const ModelSpec& model, const ExportSources& sources,
                   int64_t step, const Notify& notify, int64_t file_bytes) {
  const fs::path target = link_target(folder);
  Parameters frozen = model.list_parameters(model.lora.has_value());
  std::erase_if(frozen, [](const ParameterSpec* parameter) { return !parameter->frozen; });
  if (!frozen.empty()) {
    copy_to_parts(staging_path(target), "frozen", frozen, *sources.frozen,
                  {model.lora.has_value(), sources.type}, file_bytes);
  }
  assemble(staging_path(target), target, model, sources, step, file_bytes);
  carry_users_files(target, staging_path(target), step, notify);
  publish_folder(target, notify);
}

void require_empty_folder(const fs::path& folder) {
  if (!folder.empty() && !fs::exists(folder)) return;
  if (!fs::is_directory(folder) ||
      !std::ranges::all_of(fs::directory_iterator(folder), is_staging_path)) {
    refuse_to_overwrite(folder);
  }
}

void export_model(const fs::path& given, const ModelSpec& model, const TensorSource& weights,
                  const ExportSources& sources, int64_t step) {
  require_empty_folder(given);
  const fs::path folder = (link_target(given) / "").parent_path();
  const bool fill = fs::exists(folder);
  const fs::path staged = private_staging_path(fill ? folder / "export" : folder);
  const std::shared_ptr<void> tidy(nullptr, [&](void*) { discard_folder(staged); });
  copy_to_parts(staged, "joined", model.list_parameters(model.lora.has_value()), weights,
                {model.lora.has_value(), sources.type}, shard_bytes);
  assemble(staged, folder, model, sources, step, shard_bytes);
  if (!fill) return move_to(staged, folder);
  move_into(staged, folder, model.lora ? folder_names::adapter_config : folder_names::config);
}

}  // namespace actorpp
