#include "store/manifest.hpp"

#include <fmt/format.h>
#include <xxhash.h>

#include "store/run_folder.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* format_name = "actorpp-checkpoint";
/// The placeholder for the manifest's own checksum while that is computed.
constexpr std::string_view blank_checksum = "0000000000000000";

std::string checksum_of(std::string_view text) {
  return fmt::format("{:016x}", XXH3_64bits(text.data(), text.size()));
}

/// "checksum" sorts first, so the first occurrence of its value is that field.
std::string with_checksum(std::string text, std::string_view from, std::string_view to) {
  const size_t position = text.find(from);
  if (position != std::string::npos) text.replace(position, from.size(), to);
  return text;
}

std::string manifest_text(const Manifest& manifest) {
  const CheckpointState& state = manifest.state;
  json value = manifest.contents;
  value.update({{"checksum", blank_checksum},
                {"format", format_name},
                {"step", state.step},
                {"updates", state.updates},
                {"cursor", state.cursor},
                {"topology", state.topology_toml},
                {"config", state.config_json},
                {"data_fingerprint", state.data_fingerprint},
                {"inputs", state.inputs}});
  if (state.loss_scale) value["loss_scale"] = *state.loss_scale;
  if (state.omits_base) value["omits_base"] = true;
  if (state.best.step > 0) {
    value["best"] = {{"step", state.best.step},
                     {"loss", state.best.loss},
                     {"evaluations_since", state.best.evaluations_since},
                     {"evaluated_step", state.best.evaluated_step},
                     {"data_fingerprint", state.eval_fingerprint}};
  }
  const std::string text = value.dump(1, ' ', false, json::error_handler_t::replace) + "\n";
  return with_checksum(text, blank_checksum, checksum_of(text));
}

}  // namespace

void write_manifest(const fs::path& folder, const Manifest& manifest) {
  write_file(folder / manifest_name, manifest_text(manifest));
}

Manifest read_manifest(const fs::path& folder) {
  return parse_manifest(read_file(folder / manifest_name), folder);
}

std::string manifest_summary(const fs::path& folder) {
  Manifest manifest = read_manifest(folder);
  Digests& files = manifest.contents.files;
  if (files.contains(index_name)) files = {{index_name, files.at(index_name)}};
  return manifest_text(manifest);
}

Manifest parse_manifest(const std::string& text, const fs::path& folder) {
  const fs::path path = folder / manifest_name;
  try {
    const json value = json::parse(text);
    if (value.at("format") != format_name) {
      refuse_path(path, "not an actorpp checkpoint's manifest");
    }
    if (const auto version = value.at("version").get<int64_t>(); version > checkpoint_version) {
      throw NewerFormat(fmt::format(
          "{}: the checkpoint has format version {}, and this actorpp reads up to version {}. "
          "Use a newer actorpp",
          path.string(), version, checkpoint_version));
    }
    const auto checksum = value.at("checksum").get<std::string>();
    if (checksum_of(with_checksum(text, checksum, blank_checksum)) != checksum) {
      refuse_path(path, "its checksum does not match");
    }
    Manifest manifest{.contents = value};
    value.at("step").get_to(manifest.state.step);
    value.at("updates").get_to(manifest.state.updates);
    value.at("cursor").get_to(manifest.state.cursor);
    value.at("topology").get_to(manifest.state.topology_toml);
    value.at("config").get_to(manifest.state.config_json);
    value.at("data_fingerprint").get_to(manifest.state.data_fingerprint);
    manifest.state.inputs = value.value("inputs", PinnedInputs());
    if (value.contains("loss_scale"))
      value["loss_scale"].get_to(manifest.state.loss_scale.emplace());
    manifest.state.omits_base = value.value("omits_base", false);
    if (value.contains("best")) {
      const json& best = value["best"];
      manifest.state.best = {best.at("step"), best.at("loss"), best.at("evaluations_since"),
                             best.at("evaluated_step")};
      best.at("data_fingerprint").get_to(manifest.state.eval_fingerprint);
    }
    return manifest;
  } catch (const json::exception&) {
    refuse_path(path, "cut off, or not a checkpoint's manifest");
  }
}

}  // namespace actorpp
