#include "engine/predictions.hpp"

#include "base/value_names.hpp"
#include "device/device.hpp"

namespace actorpp {

void PredictionCollector::add(const Values& outputs) {
  const Value* rows = outputs.find(value_names::predicted_rows);
  if (rows == nullptr) return;
  microbatches_.emplace_back(rows->tensor, download(outputs.at(value_names::predictions)));
}

std::vector<protocol::TokenPrediction> PredictionCollector::take() {
  std::vector<protocol::TokenPrediction> tokens;
  for (const auto& [described, predicted] : std::exchange(microbatches_, {})) {
    const auto rows = described.accessor<int64_t, 2>();
    const auto results = predicted.accessor<double, 2>();
    for (int64_t row = 0; row < rows.size(0); ++row) {
      tokens.push_back({.sample = rows[row][0],
                        .place = rows[row][1],
                        .label = rows[row][2],
                        .prediction = static_cast<int64_t>(results[row][0]),
                        .loss = results[row][1]});
    }
  }
  return tokens;
}

}  // namespace actorpp
