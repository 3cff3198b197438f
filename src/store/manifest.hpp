#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "actorpp/error.hpp"
#include "store/checkpoint.hpp"
#include "store/files.hpp"

// The checkpoint format, which docs/checkpoints.md describes.
namespace actorpp {

inline constexpr int checkpoint_version = 1;
inline constexpr const char* manifest_name = "manifest.json";

/// What is in a checkpoint, or in one worker's part of it.
struct Contents {
  std::map<std::string, FileDigest> files;
  std::map<std::string, std::vector<int64_t>> shapes;  // of whole parameters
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

/// "NAME" for a weight, else "NAME/SLOT". The key of a slice adds the mark and its first element.
std::string tensor_key(const std::string& parameter, std::string_view slot);
inline constexpr char slot_mark = '/';
inline constexpr char slice_mark = '@';

}  // namespace actorpp
