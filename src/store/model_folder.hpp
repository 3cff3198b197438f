#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "actorpp/events.hpp"
#include "spec/model_spec.hpp"
#include "store/tensor_source.hpp"

namespace actorpp {

/// Whether the folder stores a head that differs from its embedding; empty if it has no weights.
std::optional<bool> has_separate_head(const std::filesystem::path& folder);

/// A Hugging Face folder's weights. Reads only headers, and throws InputError unless every
/// parameter but the adapters is there, whole and in its shape. `notify` hears of stored weights
/// that the model leaves out, as it does when its config has fewer blocks.
/// With `grow_vocabulary`, the rows that the embedding and the head lack are the mean of their
/// others, as after transformers' resize_token_embeddings.
std::shared_ptr<const TensorSource> open_model_folder(const std::filesystem::path& folder,
                                                      const ModelSpec& model,
                                                      const Notify& notify = {},
                                                      bool grow_vocabulary = false);
/// Likewise a PEFT adapter folder, for the adapters. It may also have copies of `base`'s weights.
std::shared_ptr<const TensorSource> open_adapter_folder(const std::filesystem::path& folder,
                                                        const ModelSpec& model,
                                                        const TensorSource* base = nullptr);
/// Throws what that would. Without a `base`, it takes such copies to be right.
void check_adapter_folder(const std::filesystem::path& folder, const ModelSpec& model,
                          const TensorSource* base);

}  // namespace actorpp
