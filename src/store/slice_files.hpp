#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "store/files.hpp"
#include "store/tensor_source.hpp"

// Tensors that many workers write a slice each of, in the keys of docs/checkpoints.md.
namespace actorpp {

using Shapes = std::map<std::string, std::vector<int64_t>>;  // of whole parameters, by name

/// Throws RunError.
FileDigest write_slices(const std::filesystem::path& file, const std::vector<TensorSlice>& slices);

/// Reads the headers, and throws InputError unless the slices cover every tensor that they are of.
std::shared_ptr<const TensorSource> open_slices(const std::filesystem::path& folder,
                                                const std::vector<std::filesystem::path>& files,
                                                Shapes shapes);

}  // namespace actorpp
