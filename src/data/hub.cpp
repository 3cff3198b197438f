#include "data/hub.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <optional>

#include "actorpp/error.hpp"
#include "data/cache.hpp"
#include "data/python.hpp"
#include "store/companions.hpp"
#include "store/files.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

/// Where the last download for this request is noted. The variables choose the hub and its cache.
fs::path receipt_path(const json& request) {
  RunningDigest key;
  key.add(request.dump());
  for (const char* variable : {"HF_ENDPOINT", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME",
                               "XDG_CACHE_HOME", "HOME"}) {
    const char* value = std::getenv(variable);
    key.add(fmt::format("{}={}\n", variable, value != nullptr ? value : ""));
  }
  return data::cache_path(key.value(), "hub");
}

/// The snapshot that a receipt names, while it is whole and still the newest in the hub's cache.
std::optional<fs::path> downloaded_before(const fs::path& receipt_file) {
  const json receipt = json::parse(std::ifstream(receipt_file), nullptr, false);
  if (!receipt.contains("folder")) return std::nullopt;
  fs::path folder = receipt["folder"].get<std::string>();
  std::string newest;
  std::ifstream(folder.parent_path().parent_path() / "refs/main") >> newest;
  if (newest != folder.filename()) return std::nullopt;
  for (const json& file : receipt["files"]) {
    if (!fs::exists(folder / file.get<std::string>())) return std::nullopt;
  }
  return folder;
}

/// The folder that `source` names, after downloading the `required` files and such of the
/// `optional` ones as exist, if it is a hub name. `key` is where the topology gave it.
fs::path fetch(const Topology& topology, const std::string& key, const std::string& source,
               const std::vector<std::string>& required, const std::vector<std::string>& optional,
               bool weights, const Notify& notify) {
  if (fs::path(source).is_absolute()) {
    std::error_code error;
    if (fs::is_directory(source, error)) return source;
    topology.refuse(key, source + " is not a folder; name a Hugging Face folder, or a hub name");
  }
  const json request = {{"do", "download"},
                        {"name", source},
                        {"required", required},
                        {"optional", optional},
                        {"weights", weights}};
  const fs::path receipt = receipt_path(request);
  if (auto folder = downloaded_before(receipt)) return *folder;

  const json reply = data::Python(notify).call(request);
  if (reply.contains("error")) topology.refuse(key, reply["error"]);
  // What was found offline may be less than the hub has, so it is asked again next time.
  if (reply["online"]) {
    data::Draft draft(receipt);
    draft.append(reply.dump());
    draft.publish();
  }
  return reply["folder"].get<std::string>();
}

bool has_tokenizer(const fs::path& folder) {
  return std::ranges::any_of(
      std::initializer_list{"tokenizer.json", "vocab.json", "tokenizer.model", "spiece.model"},
      [&](const char* name) { return fs::exists(folder / name); });
}

json ask_tokenizer(const fs::path& tokenizer, const json& request) {
  data::Python python;
  json reply = python.call({{"do", "load"}, {"folder", tokenizer.string()}});
  if (!reply.contains("error")) reply = python.call(request);
  if (reply.contains("error")) throw InputError(reply["error"]);
  return reply;
}

}  // namespace

bool tokenizes_as_bytes(const Topology& topology) {
  const std::string& name = topology.data.tokenizer;
  return name == "bytes" || (name == "auto" && topology.model.source.empty());
}

fs::path fetch_model(const Topology& topology, Fetch what, const Notify& notify) {
  if (topology.model.source.empty()) return {};
  std::vector<std::string> optional;
  if (topology.data.tokenizer == "auto")
    optional.assign(tokenizer_files.begin(), tokenizer_files.end());
  optional.emplace_back("generation_config.json");
  return fetch(topology, "model.source", topology.model.source, {"config.json"}, optional,
               what == Fetch::Everything && !topology.model.random_init, notify);
}

fs::path fetch_tokenizer(const Topology& topology, const fs::path& model_folder,
                         const Notify& notify) {
  if (tokenizes_as_bytes(topology)) return {};
  const std::string& name = topology.data.tokenizer;
  if (name == "auto") {
    return !model_folder.empty() && has_tokenizer(model_folder) ? model_folder : fs::path();
  }
  std::vector<std::string> optional(tokenizer_files.begin(), tokenizer_files.end());
  optional.emplace_back("config.json");
  fs::path folder = fetch(topology, "data.tokenizer", name, {}, optional, false, notify);
  if (!has_tokenizer(folder)) {
    topology.refuse("data.tokenizer",
                    name + " has no tokenizer.json; name a tokenizer's folder or hub name");
  }
  return folder;
}

std::vector<int64_t> encode_prompt(const fs::path& tokenizer, const std::string& text) {
  if (!tokenizer.empty()) {
    return ask_tokenizer(tokenizer, {{"do", "encode"}, {"text", text}})["tokens"];
  }
  const auto* first = reinterpret_cast<const unsigned char*>(text.data());
  return {first, first + text.size()};
}

std::string decode_tokens(const fs::path& tokenizer, const std::vector<int64_t>& tokens) {
  if (!tokenizer.empty()) {
    return ask_tokenizer(tokenizer, {{"do", "decode"}, {"tokens", tokens}})["text"];
  }
  // A model may emit any byte, and ids beyond them; both become U+FFFD where they are not UTF-8.
  std::string bytes;
  for (const int64_t token : tokens) bytes += static_cast<char>(std::min<int64_t>(token, 0xFF));
  return json::parse(json(bytes).dump(-1, ' ', false, json::error_handler_t::replace));
}

}  // namespace actorpp
