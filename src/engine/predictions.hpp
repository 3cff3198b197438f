#pragma once

#include <utility>
#include <vector>

#include "actorpp/values.hpp"
#include "protocol/messages.hpp"

namespace actorpp {

/// Brings the head's predictions to the host, without waiting for the device.
class PredictionCollector {
 public:
  /// The outputs of one microbatch, which may have none.
  void add(const Values& outputs);
  /// Once the stream has got past every `add`.
  std::vector<protocol::TokenPrediction> take();

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> microbatches_;  // their rows and predictions
};

}  // namespace actorpp
