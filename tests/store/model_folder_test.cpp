#include "store/model_folder.hpp"

#include <nlohmann/json.hpp>

#include "store/lora_merge.hpp"
#include "store/model_export.hpp"
#include "store/run_folder.hpp"
#include "store/safetensors.hpp"
#include "tests/store/small_model.hpp"
#include "tests/support/scratch.hpp"
#include "tests/support/tensor_test.hpp"

namespace actorpp::testing {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

std::string with_header(const std::string& header, const std::string& data = {}) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

/// Written without the writer under test, and in any type.
std::string safetensors_bytes(const std::map<std::string, at::Tensor>& tensors) {
  const std::map<at::ScalarType, std::string> dtypes = {
      {at::kFloat, "F32"}, {at::kBFloat16, "BF16"}, {at::kHalf, "F16"}, {at::kByte, "U8"}};
  json header = json::object();
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header[name] = {{"dtype", dtypes.at(tensor.scalar_type())},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {data.size(), data.size() + tensor.nbytes()}}};
    data.append(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
  }
  return with_header(header.dump(), data);
}

const ParameterSpec table{
    .name = "transformer.wte.weight", .shape = {3, 2}, .aliases = {"wte.weight"}};
const ParameterSpec norm{.name = "norm.weight", .shape = {2}};

at::Tensor shaped(const ParameterSpec& parameter, int first = 0) {
  return counting(parameter, first).view(parameter.shape);
}

TEST_CASE("a folder loads from each floating type, past the size of the buffer") {
  const ParameterSpec large{.name = "large", .shape = {700, 1001}};
  for (const auto type : {at::kFloat, at::kBFloat16, at::kHalf}) {
    const Scratch folder;
    const at::Tensor stored = shaped(large).sin().to(type);
    folder.write("model.safetensors", safetensors_bytes({{"large", stored}}));
    const auto source = open_model_folder(folder.path(), model_of({large}));
    CHECK(read_whole(*source, large).equal(stored.to(at::kFloat).view({-1})));
    CHECK_FALSE(source->has(large, "exp_avg"));
  }
}

TEST_CASE("shards load by alias; masks pass in silence and dropped blocks do not") {
  const Scratch folder;
  folder.write("a.safetensors", safetensors_bytes({{"wte.weight", shaped(table)},
                                                   {"h.0.attn.bias", shaped(norm).to(at::kByte)}}));
  folder.write("b.safetensors", safetensors_bytes({{"norm.weight", shaped(norm, 9)}}));
  folder.write(
      "model.safetensors.index.json",
      R"({"weight_map": {"wte.weight": "a.safetensors", "norm.weight": "b.safetensors"}})");
  std::string heard;
  const Notify notify = [&](const std::string& line) { heard += line; };
  const auto source = open_model_folder(folder.path(), model_of({table, norm}), notify);
  CHECK(read_whole(*source, table).equal(counting(table)));
  CHECK(read_whole(*source, norm).equal(counting(norm, 9)));
  CHECK(heard.empty());

  open_model_folder(folder.path(), model_of({table}), notify);
  CHECK(mentions(heard, "norm.weight"));

  fs::remove(folder.path() / "b.safetensors");
  CHECK(mentions(refusal([&] { open_model_folder(folder.path(), model_of({table})); }),
                 "b.safetensors: this file of weights is missing"));
}

TEST_CASE("a bad folder is refused with its cause") {
  const Scratch folder;
  const auto message = [&] {
    return refusal([&] { open_model_folder(folder.path(), model_of({norm})); });
  };
  const auto message_for = [&](const std::string& bytes) {
    folder.write("model.safetensors", bytes);
    return message();
  };
  CHECK(mentions(message(), "model.init = \"random\""));
  folder.write("pytorch_model.bin", "");
  CHECK(mentions(message(), "save_pretrained"));
  folder.write("model.safetensors.index.json", "{");
  CHECK(mentions(message(), "index.json: not JSON"));

  const std::string whole = safetensors_bytes({{"norm.weight", shaped(norm)}});
  CHECK(message_for(whole).empty());
  for (size_t length = 0; length < whole.size(); ++length) {
    CHECK(mentions(message_for(whole.substr(0, length)), "model.safetensors: cut off"));
  }
  CHECK(mentions(message_for("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"));
  CHECK(mentions(message_for("<!doctype html>"), "not a safetensors file"));
  CHECK(mentions(message_for(with_header(std::string(100'000, '['))), "not a safetensors file"));
  for (const std::string entry :
       {R"(7)", R"({"dtype": "F32", "shape": [2], "data_offsets": [0, 4]})",
        R"({"dtype": "F32", "shape": [-2, -1], "data_offsets": [0, 8]})",
        R"({"dtype": "F32", "shape": [2], "data_offsets": [-8, 0]})",
        R"({"dtype": "F32", "shape": [4294967296, 4294967296], "data_offsets": [0, 0]})"}) {
    CHECK(mentions(message_for(with_header("{\"x\":" + entry + "}", "12345678")), "malformed"));
  }
  CHECK(mentions(message_for(safetensors_bytes({{"x", shaped(norm)}})), "lack norm.weight"));
  CHECK(mentions(message_for(safetensors_bytes({{"norm.weight", shaped(table)}})),
                 "shape [3, 2], but the model needs [2]"));
  CHECK(mentions(message_for(safetensors_bytes({{"norm.weight", shaped(norm).to(at::kByte)}})),
                 "stored as U8"));
}

TEST_CASE("a head is separate only if a stored value differs") {
  const Scratch folder;
  const auto separate = [&](const std::map<std::string, at::Tensor>& tensors) {
    folder.write("model.safetensors", safetensors_bytes(tensors));
    return has_separate_head(folder.path()).value();
  };
  CHECK_FALSE(has_separate_head(folder.path()).has_value());
  const at::Tensor embedding = shaped({.shape = {400, 100}});
  const at::Tensor head = embedding.clone();
  CHECK_FALSE(separate({{"shared.weight", embedding}}));
  CHECK_FALSE(separate({{"lm_head.weight", head}}));
  CHECK_FALSE(separate({{"shared.weight", embedding}, {"lm_head.weight", head}}));
  head[399][99].zero_();
  CHECK(separate({{"shared.weight", embedding}, {"lm_head.weight", head}}));
}

TEST_CASE("an export appears whole, as one file or as shards, and replaces the last") {
  const Scratch scratch;
  const fs::path out = scratch.path() / "run" / "model";
  const fs::path hub = scratch.write("hub/generation_config.json", "{}").parent_path();
  scratch.write("hub/additional_chat_templates/tools.jinja", "tools");
  scratch.write("hub/README.md", "not copied");
  fs::create_symlink(scratch.write("blob", "tokens"), hub / "tokenizer.json");
  const ModelSpec model = model_of({table, norm});
  const auto export_from = [&](int first, int64_t single_file_bytes) {
    const bool existed = fs::exists(out);
    begin_export(out);
    write_export_part(out, 0, model, {{&table, weight_slot, 0, counting(table, first)}});
    write_export_part(out, 1, model, {});
    CHECK_THROWS_AS(finish_export(out, model, {}, first), RunError);
    write_export_part(out, 2, model, {{&norm, weight_slot, 0, counting(norm, first)}});
    CHECK(fs::exists(out) == existed);
    finish_export(out, model, {.companions = read_companions(hub)}, first, {}, single_file_bytes);
    const auto source = open_model_folder(out, model);
    CHECK(read_whole(*source, table).equal(counting(table, first)));
    CHECK(read_whole(*source, norm).equal(counting(norm, first)));
    CHECK(names_in(out.parent_path()) == Names{"model"});
  };

  export_from(1, 0);
  CHECK(fs::exists(out / "model-00002-of-00002.safetensors"));
  export_from(2, shard_bytes);
  CHECK(names_in(out) == Names{"actorpp_export.json", "additional_chat_templates", "config.json",
                               "generation_config.json", "model.safetensors", "tokenizer.json"});
  CHECK_FALSE(fs::is_symlink(out / "tokenizer.json"));
  CHECK(read_file(out / "tokenizer.json") == "tokens");
  const json config = json::parse(read_file(out / "config.json"));
  CHECK(config == json{{"model_type", "llama"}, {"dtype", "float32"}, {"torch_dtype", "float32"}});
}

TEST_CASE("one worker's weights become shards of a bounded size") {
  const Scratch scratch;
  const fs::path out = scratch.path() / "model";
  const ModelSpec model = model_of({table, norm});
  const int64_t file_bytes = table.elements() * float_bytes;
  begin_export(out);
  write_export_part(
      out, 0, model,
      {{&table, weight_slot, 0, counting(table)}, {&norm, weight_slot, 0, counting(norm)}},
      at::kFloat, file_bytes);
  finish_export(out, model, {}, 1, {}, file_bytes);
  CHECK(list_safetensors(out / "model-00001-of-00002.safetensors").size() == 1);
  CHECK(read_whole(*open_model_folder(out, model), norm).equal(counting(norm)));
}

TEST_CASE("adapters export under PEFT's names, load again and merge") {
  for (const bool transposed : {false, true}) {
    const Scratch scratch;
    const ParameterSpec base{.name = "h.0.fc.weight",
                             .shape = {transposed ? 3 : 4, transposed ? 4 : 3}};
    const ParameterSpec down{.name = "h.0.fc.lora_A.weight", .shape = {2, 3}, .adapter = true};
    const ParameterSpec up{.name = "h.0.fc.lora_B.weight", .shape = {4, 2}, .adapter = true};
    ModelSpec model = model_of({base, norm, down, up});
    model.lora = {.rank = 2, .alpha = 6, .targets = {"fc"}};
    model.transposed_linears = transposed;
    const fs::path out = scratch.path() / "adapter";
    begin_export(out);
    write_export_part(out, 0, model, {{&down, weight_slot, 0, counting(down, 1)}});
    write_export_part(out, 1, model, {{&up, weight_slot, 0, counting(up, 2)}});
    finish_export(out, model, {.base_model = "some/base"}, 1, {}, 0);

    CHECK(names_in(out) ==
          Names{"actorpp_export.json", "adapter_config.json", "adapter_model.safetensors"});
    CHECK(list_safetensors(out / "adapter_model.safetensors")
              .contains("base_model.model.h.0.fc.lora_A.weight"));
    const json config = json::parse(read_file(out / "adapter_config.json"));
    CHECK(config.at("fan_in_fan_out") == transposed);
    CHECK(config.at("base_model_name_or_path") == "some/base");

    scratch.write("model.safetensors",
                  safetensors_bytes({{base.name, shaped(base)}, {norm.name, shaped(norm)}}));
    const auto merged = merge_adapters(model, open_model_folder(scratch.path(), model),
                                       open_adapter_folder(out, model));
    const at::Tensor change = shaped(up, 2).mm(shaped(down, 1)).mul(3);
    CHECK(read_whole(*merged, base)
              .view(base.shape)
              .equal(shaped(base).add(transposed ? change.t() : change)));
    CHECK(read_whole(*merged, norm).equal(counting(norm)));

    model.lora->alpha = 7;
    CHECK(mentions(refusal([&] { open_adapter_folder(out, model); }), "alpha = 7"));
  }
}

}  // namespace
}  // namespace actorpp::testing
