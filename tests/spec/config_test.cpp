#include <doctest/doctest.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "spec/architecture.hpp"
#include "tests/spec/small_models.hpp"
#include "tests/support/scratch.hpp"

namespace actorpp::testing {
namespace {

ModelSpec from_folder(const Scratch& folder, const std::string& json,
                      const std::string& overrides = "", std::optional<bool> separate_head = {}) {
  folder.write("config.json", json);
  const Topology topology = Topology::parse(
      "[data]\ntrain = \"random\"\n[model]\nsource = \".\"\n[model.config]\n" + overrides,
      folder.path() / "t.toml");
  const ModelSpec model = describe_model(topology, folder.path(), separate_head);

  Topology saved = topology;
  saved.model.config_json = model.config_json;
  const ModelSpec again = describe_model(saved, {});
  CHECK(again.config_json == model.config_json);
  CHECK(again.parameters() == model.parameters());
  CHECK(again.eos_tokens == model.eos_tokens);
  CHECK(again.architecture->head().input_scale == model.architecture->head().input_scale);
  return model;
}

template <class Branch>
Branch first_branch(const ModelSpec& model, int sublayer) {
  const auto& block = std::get<BlockSpec>(model.architecture->layers[1]);
  return std::get<Branch>(block.sublayers[sublayer].branch);
}

TEST_CASE("rotary keys of transformers 4 and 5 mean the same, and an override beats both") {
  const Scratch folder;
  const std::string ramp = R"("rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0,
      "high_freq_factor": 4.0, "original_max_position_embeddings": 64)";
  const std::string start = R"({"model_type": "llama", "its_own_key": [1], )";
  const std::string four = start + R"("rope_theta": 500, "rope_scaling": {)" + ramp + "}}";
  const std::string five = start + R"("rope_parameters": {"rope_theta": 500, )" + ramp + "}}";
  CHECK(from_folder(folder, four).config_json == from_folder(folder, five).config_json);
  for (const std::string& json : {four, five}) {
    const auto rotary = [&](const std::string& overrides) {
      return *first_branch<AttentionSpec>(from_folder(folder, json, overrides), 0).rotary;
    };
    CHECK(rotary("").theta == 500);
    CHECK(rotary("").ramp->original_positions == 64);
    CHECK(rotary("rope_theta = 7").theta == 7);
    const RotaryPositions linear = rotary("rope_scaling = { type = \"linear\", factor = 2 }");
    CHECK((linear.theta == 500 && linear.factor == 2 && !linear.ramp));
  }
}

TEST_CASE("T5 scales by its config, and unties by its stored head") {
  const Scratch folder;
  const auto head = [&](const std::string& keys, std::optional<bool> separate) {
    const ModelSpec model =
        from_folder(folder, R"({"model_type": "t5")" + keys + "}", "", separate);
    return std::pair(model.architecture->head().logits.tied,
                     model.architecture->head().input_scale != 1);
  };
  const std::string four = R"(, "tie_word_embeddings": false)";
  const std::string five = R"(, "tie_word_embeddings": true, "scale_decoder_outputs": false)";
  CHECK(head("", false) == std::pair(true, true));
  CHECK(head("", true) == std::pair(false, true));
  CHECK(head(four, {}) == std::pair(false, false));
  for (const std::string& keys : {four, five}) {
    CHECK(head(keys, true) == std::pair(false, false));
    CHECK(head(keys, false) == std::pair(true, false));
  }
}

TEST_CASE("an override beats what the source derived or spelled otherwise") {
  const Scratch folder;
  const std::string saved = R"({"model_type": "t5", "feed_forward_proj": "relu", "d_model": 8,
      "dense_act_fn": "relu", "is_gated_act": false})";
  const ModelSpec model =
      from_folder(folder, saved, "feed_forward_proj = \"gated-gelu\"\nhidden_size = 32");
  const auto mlp = first_branch<MlpSpec>(model, 1);
  CHECK(mlp.gated());
  CHECK(mlp.nonlinearity == Nonlinearity::GeluTanh);
  CHECK(mlp.input.inputs == 32);
}

TEST_CASE("the generation config names the end tokens, unless the topology does") {
  const Scratch folder;
  folder.write("generation_config.json", R"({"eos_token_id": [7, 9]})");
  const std::string json = "\xEF\xBB\xBF{\"model_type\": \"qwen2\",\r\n\"eos_token_id\": 7}";
  CHECK(from_folder(folder, json).eos_tokens == std::vector<int64_t>{7, 9});
  CHECK(from_folder(folder, json, "eos_token_id = 3").eos_tokens == std::vector<int64_t>{3});
}

TEST_CASE("a bad key in the topology is refused at its line") {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"hiden_act = \"silu\"", "hidden_act"},
      {"hidden_act = \"mish\"", "use one of"},
      {"head_dim = 5", "even width"},
      {"head_dim = 1000000000000", "from 1 to"},
      {"mlp_bias = 1", "true or false"},
      {"attention_dropout = 1.5", "below 1"},
      {"pad_token_id = 40", "to 39"},
      {"rope_scaling = { rope_type = \"dynamic\" }", "llama3"},
      {"rope_scaling = { rope_type = \"linear\" }", "factor: is missing"},
      {"rope_scaling = { rope_typ = \"linear\" }", "rope_scaling.rope_type"},
      {"partial_rotary_factor = 0.5", "only 1.0"},
  };
  for (const auto& one : cases) {
    const std::string message = refusal([&] { describe(small_llama + one.first); });
    CAPTURE(message);
    CHECK(message.starts_with("t.toml:12: model.config."));
    CHECK(message.find(one.second) != std::string::npos);
  }
}

TEST_CASE("a source that we cannot compute is refused by file and key") {
  const Scratch folder;
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"model_type": "bert"})", "llama, qwen2, qwen3, "},
      {R"({"model_type": "mine", "auto_map": {}})", "remote code"},
      {R"({"model_type": "llama", "quantization_config": {"bits": 4}})", "quantization_config"},
      {R"({"model_type": "llama", "num_key_value_heads": 5})", "not a multiple"},
      {R"({"model_type": "llama", "num_hidden_layers": 18446744073709551615})", "to 8192"},
      {R"({"model_type": "qwen2", "layer_types": ["sliding_attention"]})", "layer_types"},
      {R"({"model_type": "mixtral", "router_jitter_noise": 0.1})", "router_jitter_noise"},
      {R"({"model_type": "gemma3_text", "use_bidirectional_attention": true})", "bidirectional"},
      {R"({"model_type": "qwen3", "layer_types": ["sliding_attention"]})", "layer_types"},
      {R"({"model_type": "qwen3", "rope_scaling": {"rope_type": "dynamic"}})", "rope_type"},
      {R"({"model_type": "gpt2", "add_cross_attention": true})", "add_cross_attention"},
      {R"({"model_type": "llama",)", "line 1"},
      {"[]", "one JSON object"},
      {std::string(100000, '['), "deep"},
  };
  for (const auto& one : cases) {
    const std::string message = refusal([&] { from_folder(folder, one.first); });
    CAPTURE(message);
    CHECK(message.starts_with((folder.path() / "config.json").string()));
    CHECK(message.find(one.second) != std::string::npos);
  }
}

}  // namespace
}  // namespace actorpp::testing
