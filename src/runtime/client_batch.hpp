#pragma once

#include <memory>
#include <string>
#include <utility>

#include "actorpp/data.hpp"
#include "data/samples.hpp"
#include "spec/model_spec.hpp"

// Batches that a client passes to step(), backward() or evaluate().
namespace actorpp {

/// A batch for a built-in model, as transformers takes it: `input_ids`, and perhaps `labels` and an
/// `attention_mask` for padding on the right. Throws InputError.
std::shared_ptr<const Samples> bind_tokens(const ModelSpec& model, int64_t seq_len,
                                           const Batch& batch);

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
  int64_t sequences(SampleRange range) const override { return current().sequences(range); }
  Values microbatch(SampleRange range) const override { return current().microbatch(range); }

 private:
  const Samples& current() const { return batch_ ? *batch_ : *data_; }

  std::shared_ptr<const Samples> data_;
  std::shared_ptr<const Samples> batch_;
};

}  // namespace actorpp
