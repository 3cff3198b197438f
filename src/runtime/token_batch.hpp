#pragma once

#include <memory>

#include "actorpp/data.hpp"
#include "data/samples.hpp"
#include "spec/model_spec.hpp"

namespace actorpp {

/// A batch for a built-in model, as transformers takes it: `input_ids`, and perhaps `labels` and an
/// `attention_mask` for padding on the right. Throws InputError.
std::shared_ptr<const Samples> bind_tokens(const ModelSpec& model, int64_t seq_len,
                                           const Batch& batch);

}  // namespace actorpp
