#pragma once

#include <memory>
#include <utility>

#include "actorpp/values.hpp"
#include "protocol/group_machine.hpp"

// In a real run, every payload is a Values.
namespace actorpp {

inline protocol::Payload to_payload(Values values) {
  return std::make_shared<Values>(std::move(values));
}

inline Values values_of(const protocol::Payload& payload) {
  return payload ? *static_cast<const Values*>(payload.get()) : Values();
}

protocol::Payload gradient_payload(at::Tensor flat);

/// On payloads that `gradient_payload` made.
const protocol::Arithmetic& tensor_arithmetic();

}  // namespace actorpp
