#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "actorpp/events.hpp"
#include "spec/model_spec.hpp"
#include "store/companions.hpp"
#include "store/pinned_inputs.hpp"
#include "store/tensor_source.hpp"

namespace actorpp {

/// What an export holds beside the weights and the config.
struct ExportSources {
  std::string base_model;     // model.source, for an adapter's config
  std::string base_revision;  // its commit, if it is on the hub
  Companions companions;
  PinnedInputs inputs;  // with `own_base`, an adapter's base is exported too
  at::ScalarType type = at::kFloat;
  /// The frozen weights, and such a base. A whole export takes the base alone from here.
  std::shared_ptr<const TensorSource> frozen;
};

/// The type of an export's weights; empty for the source's, if that is not known.
std::optional<at::ScalarType> export_type(Topology::Dtype dtype, const std::string& source_dtype);

/// A model up to this size becomes one file, and a larger one shards of at most this size.
inline constexpr int64_t shard_bytes = 2'000'000'000;

/// Writers hand in each element of the weights that are not frozen once over all parts; a part may
/// be empty. `folder` appears, or is replaced, only in `finish_export`, which keeps users' files in
/// it.
void begin_export(const std::filesystem::path& folder, const Notify& notify = {});
/// Returns a receipt if some of `weights` are not whole tensors.
std::string write_export_part(const std::filesystem::path& folder, int part, const ModelSpec& model,
                              const std::vector<TensorSlice>& weights,
                              at::ScalarType type = at::kFloat, int64_t file_bytes = shard_bytes);
/// If there were receipts, one writer indexes them, and then each of `parts` joins its share of
/// those tensors.
void index_export(const std::filesystem::path& folder, const std::vector<std::string>& receipts);
void join_export_part(const std::filesystem::path& folder, int part, int parts,
                      const ModelSpec& model, at::ScalarType type = at::kFloat,
                      int64_t file_bytes = shard_bytes);
void finish_export(const std::filesystem::path& folder, const ModelSpec& model,
                   const ExportSources& sources, int64_t step, const Notify& notify = {},
                   int64_t file_bytes = shard_bytes);
/// Removes what an unfinished export left.
void abandon_export(const std::filesystem::path& folder, const Notify& notify = {});

/// A whole export in one process, holding one tensor at a time. Throws InputError unless `folder`
/// is absent or empty, so of two processes that write the same one, only one succeeds.
void export_model(const std::filesystem::path& folder, const ModelSpec& model,
                  const TensorSource& weights, const ExportSources& sources, int64_t step);
/// Throws InputError unless `folder` is absent or empty.
void require_empty_folder(const std::filesystem::path& folder);

}  // namespace actorpp
