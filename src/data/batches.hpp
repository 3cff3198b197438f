#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "actorpp/events.hpp"
#include "actorpp/topology.hpp"
#include "actorpp/values.hpp"
#include "spec/model_spec.hpp"

namespace actorpp {

enum class DataUse { Train, Eval };

/// The files that the topology names, none of them opened. Throws InputError if one is missing.
std::vector<std::filesystem::path> require_data_files(const Topology& topology, DataUse use);

/// Checks every record, and tokenizes into the cache where that is needed. One rank calls it and
/// hands the others the result, which they pass to Batches. Throws InputError.
std::string prepare_data(const Topology& topology, DataUse use, const ModelSpec& model,
                         const std::filesystem::path& model_folder, const Notify& notify);

/// Places [first, first + count) of the global order.
struct SampleRange {
  int64_t first = 0;
  int64_t count = 0;
};

/// The samples in their one global order, which runs on from epoch to epoch. Evaluation is in file
/// order. Safe to share among threads.
class Batches {
 public:
  Batches(const Topology& topology, DataUse use, const ModelSpec& model,
          const std::string& prepared);
  Batches(const Batches&) = delete;
  Batches& operator=(const Batches&) = delete;
  ~Batches();

  /// In one epoch. Random data has no epochs, and gives 0.
  int64_t samples() const;
  /// Changes when the samples do, and not when their files move.
  std::string fingerprint() const;

  int64_t scored_tokens(SampleRange range) const;
  /// The values of data/value_names.hpp but for `loss_scale`; none at all for an empty range.
  Values microbatch(SampleRange range) const;

 private:
  struct State;
  std::unique_ptr<const State> state_;
};

}  // namespace actorpp
