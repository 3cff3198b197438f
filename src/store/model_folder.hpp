#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "actorpp/events.hpp"
#include "spec/model_spec.hpp"
#include "store/tensor_source.hpp"

namespace actorpp {

/// Whether the folder stores a head that differs from its embedding; empty if it has no weights.
std::optional<bool> has_separate_head(const std::filesystem::path& folder);

/// A Hugging Face folder's weights. Reads only headers, and throws InputError unless every
/// parameter but the adapters is there, whole and in its shape. `notify` hears of stored weights
/// that the model leaves out, as it does when its config has fewer blocks.
std::shared_ptr<const TensorSource> open_model_folder(const std::filesystem::path& folder,
                                                      const ModelSpec& model,
                                                      const Notify& notify = {});
/// Likewise a PEFT adapter folder, for the adapters.
std::shared_ptr<const TensorSource> open_adapter_folder(const std::filesystem::path& folder,
                                                        const ModelSpec& model);

/// Where an export's other files come from. Each may be empty.
struct ExportSources {
  std::string base_model;  // model.source, for an adapter's config
  std::filesystem::path model_folder;
  std::filesystem::path tokenizer_folder;
};

/// A model up to this size becomes one file. A larger one keeps its parts as shards, uncopied.
inline constexpr int64_t shard_bytes = 2'000'000'000;

/// Writers hand in each element of the weights once over all parts, and only the adapters if there
/// are any; a part may be empty. `folder` appears, or is replaced, only in `finish_export`.
void begin_export(const std::filesystem::path& folder);
void write_export_part(const std::filesystem::path& folder, int part,
                       const std::vector<TensorSlice>& weights);
void finish_export(const std::filesystem::path& folder, const ModelSpec& model,
                   const ExportSources& sources, int64_t single_file_bytes = shard_bytes);

/// All three steps in one process, holding one tensor at a time.
void export_model(const std::filesystem::path& folder, const ModelSpec& model,
                  const TensorSource& weights, const ExportSources& sources);

}  // namespace actorpp
