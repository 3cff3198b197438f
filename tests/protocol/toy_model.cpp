#include "tests/protocol/toy_model.hpp"

#include <array>
#include <cmath>
#include <numeric>
#include <set>

namespace actorpp::testing {

uint64_t mix(uint64_t value) {
  value = (value + 1) * 6364136223846793005U;
  return value ^ (value >> 29);
}

void ToyBucket::update(const Numbers& gradient, int64_t update) {
  for (size_t element = 0; element < weights.size(); ++element) {
    momentum[element] = 3 * momentum[element] + gradient[element];
    weights[element] += momentum[element] * update;
  }
}

Numbers toy_forward(const LayerSpec& layer, const ToyWeights& weights, Numbers input) {
  uint64_t digest = 0;
  for (const int bucket : layer.buckets) {
    for (const uint64_t weight : weights.at(bucket).weights) digest = mix(digest + weight);
  }
  for (uint64_t& value : input) value = mix(value + digest);
  return input;
}

Numbers toy_backward(const Numbers& input, Numbers gradient) {
  for (size_t sample = 0; sample < input.size(); ++sample) {
    gradient.at(sample) = mix(gradient.at(sample) + input[sample]);
  }
  return gradient;
}

uint64_t toy_weight_gradient(const Numbers& input, const Numbers& gradient, size_t element) {
  uint64_t sum = 0;
  for (size_t sample = 0; sample < input.size(); ++sample) {
    sum += mix((input[sample] ^ gradient.at(sample)) + element);
  }
  return sum;
}

double toy_loss(const Numbers& output) {
  double sum = 0;
  for (const uint64_t value : output) sum += static_cast<double>(value % 1000);
  return sum;
}

double toy_square(uint64_t gradient) { return static_cast<double>(gradient % 1000); }

Numbers samples_from(int64_t first, int64_t count) {
  Numbers samples(count);
  std::iota(samples.begin(), samples.end(), first);
  return samples;
}

Numbers run_unsplit(const ModelSpec& model, const ToyWeights& weights, Numbers input) {
  for (const LayerSpec& layer : model.layers) input = toy_forward(layer, weights, std::move(input));
  return input;
}

ToyHistory train_unsplit(const ModelSpec& model, int64_t steps, int64_t batch_size) {
  ToyWeights weights;
  for (int bucket = 0; bucket < std::ssize(model.buckets); ++bucket) {
    const int64_t elements = model.buckets[bucket].elements;
    weights[bucket] = {samples_from(100 * bucket, elements), Numbers(elements)};
  }
  ToyHistory history{{weights}, {0}, {0}};
  for (int64_t step = 1; step <= steps; ++step) {
    std::vector<Numbers> inputs = {samples_from((step - 1) * batch_size, batch_size)};
    for (const LayerSpec& layer : model.layers) {
      inputs.push_back(toy_forward(layer, weights, inputs.back()));
    }
    std::map<int, Numbers> sums;
    Numbers gradient = inputs.back();
    for (size_t layer = model.layers.size(); layer-- > 0;) {
      for (const int bucket : model.layers[layer].buckets) {
        if (!model.buckets[bucket].trainable) continue;
        Numbers& sum = sums.try_emplace(bucket, model.buckets[bucket].elements).first->second;
        for (size_t element = 0; element < sum.size(); ++element) {
          sum[element] += toy_weight_gradient(inputs[layer], gradient, element);
        }
      }
      gradient = toy_backward(inputs[layer], std::move(gradient));
    }
    double squares = 0;
    for (const auto& [bucket, sum] : sums) {
      for (const uint64_t value : sum) squares += toy_square(value);
      weights[bucket].update(sum, step);
    }
    history.weights.push_back(weights);
    history.loss.push_back(toy_loss(inputs.back()) / static_cast<double>(batch_size));
    history.grad_norm.push_back(std::sqrt(squares));
  }
  return history;
}

ModelSpec random_model(Dice& dice) {
  ModelSpec model;
  model.vocab_size = 4;
  model.layers.resize(dice.roll(1, 6) + 2);
  model.layers.front().kind = LayerKind::Embedding;
  model.layers.back().kind = LayerKind::Head;
  const int last = static_cast<int>(model.layers.size()) - 1;
  const auto add_bucket = [&](const std::set<int>& users) {
    for (const int layer : users) {
      model.layers[layer].buckets.push_back(static_cast<int>(model.buckets.size()));
    }
    model.buckets.push_back({.layers = {users.begin(), users.end()},
                             .trainable = !dice.one_in(5),
                             .elements = dice.roll(1, 5)});
    if (model.layers[*users.begin()].kind == LayerKind::Block || dice.one_in(3)) return;
    // A matrix over the vocabulary, and perhaps a rest.
    BucketSpec& bucket = model.buckets.back();
    bucket.parameters = {{.shape = {model.vocab_size, dice.roll(1, 3)}}};
    bucket.elements = bucket.parameters.front().elements() + dice.roll(0, 2);
  };
  for (int layer = 0; layer <= last; ++layer) {
    if (!dice.one_in(6)) add_bucket({layer});
  }
  if (dice.one_in(2)) add_bucket({0, last});
  if (dice.one_in(3)) add_bucket({dice.roll(0, last), dice.roll(0, last), dice.roll(0, last)});
  return model;
}

std::vector<int> random_split(Dice& dice, int blocks, int pieces) {
  std::vector<int> split(pieces);
  while (blocks-- > 0) ++split[dice.roll(0, pieces - 1)];
  return split;
}

Layout random_layout(Dice& dice, const ModelSpec& model, int stages, int replicas) {
  constexpr std::array names{"gpipe", "1f1b", "interleaved", "zb-h1",
                             "zb-h2", "zbv",  "dualpipev",   "auto"};
  const std::string name = names[dice.roll(0, names.size() - 1)];
  ScheduleRequest request{.stages = stages, .chunks = dice.roll(1, 7)};
  if (name == "interleaved") request.virtual_stages = dice.roll(1, 3);
  if (name == "auto") {
    request.stage_of_piece = piece_placements("1f1b", stages).front();
    for (int more = dice.roll(0, 3); more > 0; --more) {
      std::vector<int>& placement = request.stage_of_piece;
      const int at = dice.roll(0, stages);
      placement.insert(placement.begin() + at, dice.roll(0, stages - 1));
    }
    request.memory_limit = dice.roll(1, stages + 1);
  }
  Layout layout{.ranks = dice.roll(1, stages * replicas),
                .replicas = replicas,
                .zero = dice.roll(0, 3),
                .schedule = make_schedule(name, request)};
  if (layout.zero > 0 && dice.one_in(2)) {
    layout.zero_group = dice.roll(1, replicas);
    while (replicas % *layout.zero_group != 0) ++*layout.zero_group;
  }
  layout.prefetch = dice.roll(0, 2);
  layout.barrier = dice.one_in(2);
  while (layout.workers() % layout.ranks != 0) ++layout.ranks;
  layout.blocks = random_split(dice, model.blocks(), layout.schedule.pieces());
  layout.recompute.resize(layout.schedule.pieces());
  return layout;
}

}  // namespace actorpp::testing
