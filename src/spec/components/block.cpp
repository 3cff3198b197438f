#include "spec/components/builder.hpp"

namespace actorpp {

ValueSpec BlockSpec::declare(Builder& builder, const ValueSpec& x) const {
  builder.dropout(dropout);
  ValueSpec hidden = x;
  for (const Sublayer& sublayer : sublayers) {
    const ValueSpec normalized = sublayer.norm.declare(builder, hidden);
    const auto declare_branch = [&](const auto& each) { return each.declare(builder, normalized); };
    const ValueSpec y = std::visit(declare_branch, sublayer.branch);
    if (sublayer.post_norm) sublayer.post_norm->declare(builder, y);
    hidden.requires_grad |= y.requires_grad;
  }
  if (const auto& bias = relative_bias) {
    const ModelSpec& spec = builder.spec();
    const ShardedDimension heads =
        shard_heads(bias->heads, bias->heads, 1, spec.tensor_index, spec.tensor_size).queries;
    const Initializer initializer = Initializer::normal(bias->deviation);
    builder.parameter(ParameterRole::Weight,
                      {bias->module + ".weight", {bias->buckets, bias->heads}, initializer}, heads,
                      1);
    builder.position_bias_width = 2 * heads.count();  // a distance in each direction
  }
  return hidden;
}

}  // namespace actorpp
