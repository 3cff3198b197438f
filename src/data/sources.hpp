#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "actorpp/events.hpp"
#include "actorpp/topology.hpp"
#include "data/samples.hpp"

// From the entries of data.train and data.eval to their files. Nothing is opened.
namespace actorpp::data {

enum class Format : uint8_t { Text, Records, Megatron, Parquet, Arrow, Csv, Tsv, Dataset };

/// One file, or a dataset that the `datasets` library reads.
struct Input {
  std::filesystem::path path;
  Format format = Format::Text;
  std::string compression;  // as pyarrow names it
  Topology::Data::Source options;

  /// Tokens that are cut into windows, as against records.
  bool is_stream() const { return format == Format::Text || format == Format::Megatron; }
};

struct Entry {
  std::filesystem::path path;  // as it was given
  double weight = 0;
  std::vector<Input> inputs;
};

/// The key that names the files for that use: data.eval_fraction takes them from data.train.
std::string data_key(const Topology& topology, DataUse use);

/// Throws InputError if an entry names nothing, or a file of a kind that is not read.
std::vector<Entry> find_entries(const Topology& topology, DataUse use, const Notify& notify);

/// Those beneath a folder that are not hidden, in the order of their paths.
std::vector<std::filesystem::path> files_beneath(const std::filesystem::path& folder);

}  // namespace actorpp::data
