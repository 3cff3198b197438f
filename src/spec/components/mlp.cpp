#include <array>

#include "spec/components/builder.hpp"

namespace actorpp {

ValueSpec MlpSpec::declare(Builder& builder, const ValueSpec& x) const {
  builder.limit_tensor_size(output.inputs, "feed-forward columns");
  builder.dropout(dropout);
  const ShardedDimension shard =
      shard_columns(output.inputs, builder.spec().tensor_index, builder.spec().tensor_size);
  const ValueSpec projected = input.declare(builder, x, std::array{shard, shard});
  builder.elementwise(projected.width, projected.requires_grad);
  if (projected.requires_grad) builder.saves(builder.bytes(projected.width));
  const int64_t inner = shard.count();
  builder.temporaries(builder.bytes(inner + projected.width));  // the activation's two gradients
  return output.declare(builder,
                        {inner, projected.requires_grad, shard, /*saved=*/false, x.in_region});
}

}  // namespace actorpp
