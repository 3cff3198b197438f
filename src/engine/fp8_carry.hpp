#pragma once

#include "actorpp/values.hpp"
#include "protocol/messages.hpp"
#include "spec/model_spec.hpp"

// fp8.communication. Each row has a scale of its own, in one byte, so that a token with outliers
// costs the others nothing, and no other sample in the microbatch changes what arrives.
namespace actorpp {

/// What `worker` sends in `envelope`: activations and their gradients in fp8, if the model asks for
/// that and they leave the worker. All else stays as it is.
Values compress_carry(Values values, const protocol::Envelope& envelope, int worker,
                      const ModelSpec& model);

/// The reverse, in the type of the model's activations.
Values expand_carry(Values values, const ModelSpec& model);

}  // namespace actorpp
