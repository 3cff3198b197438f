#include <array>

#include "spec/components/builder.hpp"

namespace actorpp {

ValueSpec HeadSpec::declare(Builder& builder, const ValueSpec& x) const {
  const ModelSpec& spec = builder.spec();
  builder.limit_tensor_size(logits.outputs(), "tokens in its vocabulary");
  builder.dropout(dropout);
  const std::array shard = {shard_columns(logits.outputs(), spec.tensor_index, spec.tensor_size)};
  ValueSpec scores = logits.declare(builder, norm.declare(builder, x), shard);
  builder.elementwise(scores.width, false);
  const int64_t copies = soft_cap > 0 ? 2 : 1;
  if (scores.requires_grad) builder.saves(copies * builder.bytes(scores.width));
  builder.load().logits = {builder.tokens(), scores.width, scores.requires_grad, copies};
  return scores;
}

}  // namespace actorpp
