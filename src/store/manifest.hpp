#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "actorpp/error.hpp"
#include "store/checkpoint.hpp"
#include "store/files.hpp"
#include "store/slice_files.hpp"

// The checkpoint format, which docs/checkpoints.md describes.
namespace actorpp {

inline constexpr int rectangles_version = 2;  // the first with slices that are not flat
inline constexpr int checkpoint_version = 2;  // the newest
inline constexpr const char* manifest_name = "manifest.json";

/// What is in a checkpoint, or in one worker's part of it.
struct Contents {
  std::map<std::string, FileDigest> files;
  Shapes shapes;
  int version = 1;  // the oldest that can describe it, so that older releases read what they can
};

struct Manifest {
  CheckpointState state;
  Contents contents;
};

/// Not damage: a later actorpp can read it, so a run must not set it aside.
class NewerFormat : public InputError {
 public:
  using InputError::InputError;
};

std::string to_receipt(const Contents& contents);
Contents from_receipt(const std::string& receipt);

void write_manifest(const std::filesystem::path& folder, const Manifest& manifest);
/// Throws NewerFormat, or InputError if it is missing or fails its own checksum.
Manifest read_manifest(const std::filesystem::path& folder);

}  // namespace actorpp
