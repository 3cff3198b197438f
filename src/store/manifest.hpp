#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "actorpp/error.hpp"
#include "store/checkpoint.hpp"
#include "store/files.hpp"
#include "store/slice_files.hpp"

// The checkpoint format, which docs/checkpoints.md describes.
namespace actorpp {

inline constexpr int baseless_version = 3;    // the first that may leave out an adapter's base
inline constexpr int checkpoint_version = 3;  // the newest
inline constexpr const char* manifest_name = "manifest.json";
inline constexpr const char* index_name = "slices.index";

/// What is in a checkpoint.
struct Contents {
  Digests files;
  Shapes shapes;
  int version = 1;  // the oldest that can describe it, so that older releases read what they can
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(FileDigest, bytes, xxh3)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Contents, files, shapes, version)

struct Manifest {
  CheckpointState state;
  Contents contents;
};

/// The checkpoint is from a later actorpp. It is not damaged, so a run must not set it aside.
class NewerFormat : public InputError {
 public:
  using InputError::InputError;
};

void write_manifest(const std::filesystem::path& folder, const Manifest& manifest);
/// Throws NewerFormat, or InputError if it is missing or fails its own checksum.
Manifest read_manifest(const std::filesystem::path& folder);

/// The manifest for the ranks after the first. It lists no part if there is an index.
std::string manifest_summary(const std::filesystem::path& folder);
Manifest parse_manifest(const std::string& text, const std::filesystem::path& folder);

}  // namespace actorpp
