#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "actorpp/error.hpp"
#include "store/companions.hpp"
#include "store/folder_names.hpp"
#include "store/model_folder.hpp"
#include "store/safetensors.hpp"
#include "store/slice_files.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

fs::path part_path(const fs::path& folder, int part) {
  return staging_path(folder) / fmt::format("part-{:05}", part);
}

fs::path slices_folder(const fs::path& folder) { return staging_path(folder) / "slices"; }

TensorHeading heading_of(const ParameterSpec& parameter) {
  return {parameter.adapter ? folder_names::in_adapter_file(parameter.name) : parameter.name,
          parameter.shape};
}

std::vector<const ParameterSpec*> exported_parameters(const ModelSpec& model) {
  std::vector<const ParameterSpec*> exported;
  for (const BucketSpec& bucket : model.buckets) {
    for (const ParameterSpec& parameter : bucket.parameters) {
      if (parameter.adapter == model.lora.has_value()) exported.push_back(&parameter);
    }
  }
  return exported;
}

void write_json(const fs::path& path, const json& value) {
  write_file(path, value.dump(2, ' ', false, json::error_handler_t::replace) + "\n");
}

json model_config(const ModelSpec& model) {
  json config = json::parse(model.config_json);
  config["dtype"] = "float32";
  if (config.contains("torch_dtype")) config["torch_dtype"] = "float32";  // transformers 4's name
  return config;
}

json adapter_config(const ModelSpec& model, const std::string& base_model) {
  const Topology::Lora& lora = *model.lora;
  const bool whole_alpha = lora.alpha == std::floor(lora.alpha) && std::abs(lora.alpha) < 1e15;
  return {{"peft_type", "LORA"},
          {"task_type", model.encoder_decoder ? "SEQ_2_SEQ_LM" : "CAUSAL_LM"},
          {"base_model_name_or_path", base_model.empty() ? json() : json(base_model)},
          {"r", lora.rank},
          {"lora_alpha", whole_alpha ? json(std::llround(lora.alpha)) : json(lora.alpha)},
          {"lora_dropout", lora.dropout},
          {"target_modules", lora.targets},
          {"fan_in_fan_out", model.transposed_linears},
          {"bias", "none"},
          {"inference_mode", true}};
}

void join_parts(const std::set<fs::path>& parts, const StoredTensors& tensors, const fs::path& to) {
  if (parts.size() == 1) return rename_durably(*parts.begin(), to);
  std::vector<TensorHeading> headings;
  for (const auto& [name, tensor] : tensors) headings.push_back({name, tensor.shape});
  SafetensorsWriter writer(to, headings);
  for (const auto& [name, tensor] : tensors) writer.append(tensor);
  writer.finish();
  for (const fs::path& part : parts) fs::remove(part);
}

void index_parts(const std::set<fs::path>& parts, const StoredTensors& tensors, int64_t elements,
                 const fs::path& folder) {
  std::map<fs::path, std::string> shards;
  for (const fs::path& part : parts) {
    const auto shard =
        fmt::format("model-{:05}-of-{:05}.safetensors", shards.size() + 1, parts.size());
    rename_durably(part, folder / shard);
    shards[part] = shard;
  }
  json index = {{"metadata", {{"total_size", elements * float_bytes}}}};
  for (const auto& [name, tensor] : tensors) index["weight_map"][name] = shards.at(tensor.file);
  write_json(folder / folder_names::weight_index, index);
}

/// Holds one tensor at a time.
void write_parts(const fs::path& folder, const std::vector<const ParameterSpec*>& parameters,
                 const TensorSource& weights) {
  for (size_t first = 0, end = 0; first < parameters.size(); first = end) {
    std::vector<TensorHeading> headings;
    for (int64_t bytes = 0; end < parameters.size() && bytes < shard_bytes; ++end) {
      headings.push_back(heading_of(*parameters[end]));
      bytes += parameters[end]->elements() * float_bytes;
    }
    SafetensorsWriter writer(staging_path(folder) / fmt::format("joined-{:07}", first), headings);
    for (size_t index = first; index < end; ++index) {
      const at::Tensor values = at::empty({parameters[index]->elements()}, at::kFloat);
      weights.read(*parameters[index], weight_slot, 0, values);
      writer.append(values);
    }
    writer.finish();
  }
}

/// Makes parts of the weights that no worker had whole.
void join_slices(const fs::path& folder, const ModelSpec& model) {
  const fs::path sliced = slices_folder(folder);
  if (!fs::exists(sliced)) return;
  std::vector<const ParameterSpec*> parameters = exported_parameters(model);
  Shapes shapes;
  for (const ParameterSpec* parameter : parameters) shapes[parameter->name] = parameter->shape;
  const auto slices =
      open_slices(sliced, {fs::directory_iterator(sliced), fs::directory_iterator()}, shapes);
  std::erase_if(parameters, [&](const auto* one) { return !slices->has(*one, weight_slot); });
  write_parts(folder, parameters, *slices);
  remove_folder(sliced);
}

}  // namespace

void begin_export(const fs::path& folder) {
  remove_folder(staging_path(folder));
  make_folder(staging_path(folder));
}

void write_export_part(const fs::path& folder, int part, const std::vector<TensorSlice>& weights) {
  std::vector<TensorHeading> headings;
  std::vector<TensorSlice> wholes;
  std::vector<TensorSlice> slices;
  for (const TensorSlice& weight : weights) {
    const ParameterSpec& parameter = *weight.parameter;
    const bool whole = !parameter.cut && weight.values.numel() == parameter.elements();
    (whole ? wholes : slices).push_back(weight);
    if (whole) headings.push_back(heading_of(parameter));
  }
  if (!slices.empty()) write_slices(slices_folder(folder) / fmt::to_string(part), slices);
  if (wholes.empty()) return;
  SafetensorsWriter writer(part_path(folder, part), headings);
  for (const TensorSlice& weight : wholes) writer.append(weight.values);
  writer.finish();
}

void finish_export(const fs::path& folder, const ModelSpec& model, const ExportSources& sources,
                   int64_t single_file_bytes) {
  join_slices(folder, model);
  const fs::path staged = staging_path(folder);
  const std::set<fs::path> parts{fs::directory_iterator(staged), fs::directory_iterator()};
  StoredTensors tensors;
  for (const fs::path& part : parts) {
    StoredTensors repeated = list_safetensors(part);
    tensors.merge(repeated);
    TORCH_CHECK(repeated.empty(), "two parts of an export hold ", repeated.begin()->first);
  }
  int64_t elements = 0;
  for (const ParameterSpec* parameter : exported_parameters(model)) {
    if (!tensors.contains(heading_of(*parameter).name)) {
      throw RunError(
          fmt::format("cannot write {}: no part holds {}. Every host must see the same "
                      "output.dir",
                      folder.string(), parameter->name));
    }
    elements += parameter->elements();
  }

  if (model.lora) {
    join_parts(parts, tensors, staged / folder_names::adapter_weights);
    write_json(staged / folder_names::adapter_config, adapter_config(model, sources.base_model));
  } else {
    if (parts.size() == 1 || elements * float_bytes <= single_file_bytes) {
      join_parts(parts, tensors, staged / folder_names::weights);
    } else {
      index_parts(parts, tensors, elements, staged);
    }
    write_json(staged / folder_names::config, model_config(model));
  }
  copy_companions(sources, staged);
  publish_folder(folder);
}

void export_model(const fs::path& folder, const ModelSpec& model, const TensorSource& weights,
                  const ExportSources& sources) {
  begin_export(folder);
  try {
    write_parts(folder, exported_parameters(model), weights);
    finish_export(folder, model, sources);
  } catch (...) {
    std::error_code ignored;
    fs::remove_all(staging_path(folder), ignored);
    throw;
  }
}

}  // namespace actorpp
