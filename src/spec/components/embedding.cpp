#include "spec/components/builder.hpp"

namespace actorpp {

ValueSpec EmbeddingSpec::declare(Builder& builder, const ValueSpec& x) const {
  const ModelSpec& spec = builder.spec();
  if (encoder_norm) builder.encoder_output = encoder_norm->declare(builder, x);
  const Initializer table{Initializer::Kind::Normal, deviation, padding_row};
  bool trained = builder.parameter(tied ? ParameterRole::Tied : ParameterRole::Weight,
                                   {module + ".weight", {vocabulary, width}, table, aliases},
                                   shard_columns(vocabulary, spec.tensor_index, spec.tensor_size));
  if (positions) {
    trained |= builder.parameter(
        ParameterRole::Weight,
        {positions->module + ".weight", {positions->count, width}, Initializer::normal(deviation)});
  }
  builder.reduce_from_tensor_parallel(width);
  builder.dropout(dropout);

  const auto elements = static_cast<double>(builder.tokens() * width);
  builder.load().forward_flops += elements;
  if (!trained) return {width, spec.layer_forces_gradient(builder.layer_index())};
  builder.load().backward_weight_flops += elements;
  builder.load().queued_bytes += builder.bytes(width);
  builder.temporaries(builder.fp32_bytes(width));
  return {width, /*requires_grad=*/true};
}

}  // namespace actorpp
