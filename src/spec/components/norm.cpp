#include "spec/components/builder.hpp"

namespace actorpp {

NormSpec NormSpec::named(const std::string& name) const {
  NormSpec norm = *this;
  norm.module = name;
  return norm;
}

ValueSpec NormSpec::declare(Builder& builder, const ValueSpec& x) const {
  const auto vector = [&](const char* suffix, double value) {
    builder.parameter(ParameterRole::Weight, {.name = module + suffix,
                                              .shape = {width},
                                              .initializer = {.value = value},
                                              .partial_gradient = x.shard || x.in_region});
  };
  vector(".weight", initial);
  if (layer_norm) vector(".bias", 0);
  builder.elementwise(builder.local(x, x.width), x.requires_grad);
  const int64_t statistics = builder.fp32_bytes((layer_norm ? 2 : 1) * (x.width / width));
  if (x.requires_grad) builder.saves(builder.local(x, builder.bytes(x.width) + statistics));
  return x;
}

}  // namespace actorpp
