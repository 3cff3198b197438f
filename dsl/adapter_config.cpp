#include "dsl/adapter_config.hpp"

#include <fmt/format.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "actorpp/error.hpp"

namespace actorpp::dsl {

Topology::Model read_adapter_config(const std::filesystem::path& folder) {
  using nlohmann::json;
  const std::filesystem::path file = folder / "adapter_config.json";
  std::ifstream stream(file);
  if (!stream) {
    throw InputError(
        fmt::format("{}: cannot open it; name the folder of a PEFT adapter", file.string()));
  }
  try {
    const json config = json::parse(stream);
    const auto get = [&]<class T>(const char* key, const T& absent) {
      return config.value(key, json()).is_null() ? absent : config[key].get<T>();
    };
    using Names = std::vector<std::string>;
    Topology::Model model{.source = get("base_model_name_or_path", std::string()),
                          .revision = get("revision", std::string("main"))};
    if (std::filesystem::is_directory(model.source)) {
      model.source = std::filesystem::absolute(model.source);
    }
    Topology::Lora& lora = model.lora.emplace();
    config.at("r").get_to(lora.rank);
    config.at("lora_alpha").get_to(lora.alpha);
    lora.dropout = get("lora_dropout", 0.0);
    lora.targets = config.value("target_modules", json()) == "all-linear"
                       ? Names{"all-linear"}
                       : get("target_modules", Names());
    for (const std::string& stack : get("target_parameters", Names()))
      lora.targets.push_back(stack);
    lora.rslora = get("use_rslora", false);
    lora.dora = get("use_dora", false);
    lora.modules_to_save = get("modules_to_save", Names());
    return model;
  } catch (const json::exception&) {
    throw InputError(
        fmt::format("{}: only LoRA with an r, a lora_alpha and a list of target_modules is read. "
                    "Merge it with PEFT's merge_and_unload, and use that model",
                    file.string()));
  }
}

}  // namespace actorpp::dsl
