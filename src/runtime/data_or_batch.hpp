#pragma once

#include <memory>
#include <string>
#include <utility>

#include "data/samples.hpp"

namespace actorpp {

/// The samples that workers read: the data's, or for one call those of a batch handed in. The batch
/// changes only between calls, when no worker reads.
class DataOrBatch final : public Samples {
 public:
  explicit DataOrBatch(std::shared_ptr<const Samples> data) : data_(std::move(data)) {}

  /// Null goes back to the data.
  void hand_in(std::shared_ptr<const Samples> batch) { batch_ = std::move(batch); }

  int64_t samples() const override { return current().samples(); }
  std::string fingerprint() const override { return current().fingerprint(); }
  int64_t scored_tokens(SampleRange range) const override { return current().scored_tokens(range); }
  Values microbatch(SampleRange range) const override { return current().microbatch(range); }

 private:
  const Samples& current() const { return batch_ ? *batch_ : *data_; }

  std::shared_ptr<const Samples> data_;
  std::shared_ptr<const Samples> batch_;
};

}  // namespace actorpp
