#include "protocol/predictions.hpp"

#include <algorithm>
#include <limits>

namespace actorpp::protocol {

Predictions join_predictions(const Evaluate& evaluate, int64_t step,
                             std::span<const Done> answers) {
  std::vector<TokenPrediction> tokens;
  for (const Done& answer : answers) {
    tokens.insert(tokens.end(), answer.predictions.begin(), answer.predictions.end());
  }
  std::ranges::sort(tokens, {}, [](const TokenPrediction& token) {
    return std::pair(token.sample, token.place);
  });
  Predictions joined;
  auto token = tokens.begin();
  for (int64_t index = evaluate.first_sample; std::ssize(joined.samples) < evaluate.samples;
       ++index) {
    Prediction& sample = joined.samples.emplace_back(Prediction{step, index});
    for (; token != tokens.end() && token->sample == index; ++token) {
      sample.loss += token->loss;
      sample.labels.push_back(token->label);
      sample.predictions.push_back(token->prediction);
    }
    sample.loss = sample.labels.empty() ? std::numeric_limits<double>::quiet_NaN()
                                        : sample.loss / static_cast<double>(sample.labels.size());
  }
  return joined;
}

}  // namespace actorpp::protocol
