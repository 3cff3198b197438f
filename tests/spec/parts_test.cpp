#include "spec/parts.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "actorpp/error.hpp"
#include "tests/spec/small_models.hpp"

namespace actorpp::testing {
namespace {

std::vector<ModelSpec> tensor_parts(const ModelSpec& whole, int tensor) {
  std::vector<ModelSpec> parts;
  parts.reserve(tensor);
  for (int index = 0; index < tensor; ++index) parts.push_back(tensor_part(whole, index, tensor));
  return parts;
}

const std::string nine_heads = R"(model_type = "qwen2"
vocab_size = 5003
hidden_size = 36
intermediate_size = 50
num_hidden_layers = 1
num_attention_heads = 9
num_key_value_heads = 3
)";
const std::string adapters = "[model.lora]\ntargets = [\"all-linear\", \"lm_head\"]\n";

/// For each parameter, how often the first of a bucket's sharers holds each index of the sharded
/// dimension.
std::map<std::string, std::vector<int>> coverage(const std::vector<ModelSpec>& parts) {
  std::map<std::string, std::vector<int>> counts;
  for (const ModelSpec& part : parts) {
    for (const BucketSpec& bucket : part.buckets) {
      if (bucket.sharers.first != part.tensor_index) continue;
      for (const ParameterSpec& parameter : bucket.parameters) {
        const Shard shard =
            parameter.shard.value_or(Shard{parameter.shape, {{0, {{0, parameter.shape[0]}}}}});
        const auto& [dimension, runs] = *shard.runs.begin();
        std::vector<int>& count = counts[parameter.name];
        count.resize(shard.whole_shape[dimension]);
        int64_t held = 0;
        for (const Range& run : runs) {
          for (int64_t index = 0; index < run.count; ++index) ++count.at(run.first + index);
          held += run.count;
        }
        CHECK(held == parameter.shape[dimension]);
      }
    }
  }
  return counts;
}

void check_parts(const ModelSpec& whole, int tensor) {
  const std::vector<ModelSpec> parts = tensor_parts(whole, tensor);
  int64_t elements = 0;
  for (const ModelSpec& part : parts) {
    REQUIRE(part.buckets.size() == parts.front().buckets.size());
    for (size_t index = 0; index < part.buckets.size(); ++index) {
      const BucketSpec& bucket = part.buckets[index];
      const BucketSpec& first = parts[bucket.sharers.first].buckets[index];
      CHECK(bucket.elements > 0);
      CHECK(bucket.elements == first.elements);
      CHECK(bucket.sharers.count == first.sharers.count);
      CHECK(part.tensor_index < bucket.sharers.first + bucket.sharers.count);
      if (&bucket == &first) elements += bucket.elements;
    }
  }
  CHECK(elements == whole.parameters());
  for (const auto& [name, counts] : coverage(parts)) {
    CAPTURE(name);
    CHECK(std::ranges::count(counts, 1) == std::ssize(counts));
  }
}

TEST_CASE("the parts of a model hold each element once, apart from sharers") {
  for (const std::string& config : {small_llama, small_qwen3, small_gpt2, small_t5, nine_heads}) {
    for (const ModelSpec& whole : {describe(config), describe(config + adapters)}) {
      for (int tensor = 1; tensor <= whole.attention_heads; ++tensor) {
        CAPTURE(config);
        CAPTURE(tensor);
        check_parts(whole, tensor);
      }
    }
  }
}

TEST_CASE("workers get whole key heads, or share one and split its queries") {
  const auto heads = [](int tensor) {
    std::vector<int64_t> counts;
    for (const ModelSpec& part : tensor_parts(describe(nine_heads), tensor)) {
      constexpr int64_t head_width = 4;
      int64_t queries = 0;
      for (const BucketSpec& bucket : part.buckets) {
        for (const ParameterSpec& one : bucket.parameters) {
          if (one.name.ends_with("q_proj.bias")) queries = one.elements() / head_width;
          if (!one.name.ends_with("k_proj.bias")) continue;
          counts.insert(counts.end(), {queries, one.elements() / head_width, bucket.sharers.count});
        }
      }
    }
    return counts;
  };
  CHECK(heads(2) == std::vector<int64_t>{3, 1, 1, 6, 2, 1});
  CHECK(heads(4) == std::vector<int64_t>{3, 1, 1, 3, 1, 1, 1, 1, 2, 2, 1, 2});
}

TEST_CASE("a part's loads are for its own sizes") {
  const ModelSpec whole = describe(small_llama);
  CHECK(tensor_part(whole, 1, 2).layers[1].load.backward_weight_flops ==
        whole.layers[1].load.backward_weight_flops / 2);
}

TEST_CASE("a model that cannot be split says why") {
  ModelSpec whole = describe(small_llama);
  CHECK_FALSE(tensor_obstacle(whole, 4));
  CHECK_THROWS_WITH_AS(tensor_parts(whole, 5), doctest::Contains("4 attention heads"), InputError);
  whole.architecture = nullptr;
  CHECK_FALSE(tensor_obstacle(whole, 1));
  CHECK_THROWS_WITH_AS(tensor_parts(whole, 2), doctest::Contains("built-in families"), InputError);
}

}  // namespace
}  // namespace actorpp::testing
