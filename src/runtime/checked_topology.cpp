// Checking a Topology that a client built, and that all ranks gave the same one.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "dsl/settings.hpp"
#include "runtime/startup.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view written_name = "Topology";

Topology read_back(const Topology& given) {
  try {
    // What a file left as a hub name stays one, whatever the working directory holds.
    const auto stays_hub_name = [&](const std::string& key, const std::string& name) {
      return given.origins.contains(key) && !name.empty() && !name.starts_with('/');
    };
    const bool hub_model = stays_hub_name("model.source", given.model.source);
    const bool hub_tokenizer = stays_hub_name("data.tokenizer", given.data.tokenizer);
    Topology topology = given;
    if (hub_model) topology.model.source = "/";
    if (hub_tokenizer) topology.data.tokenizer = "/";
    topology = Topology::parse(topology.to_toml(), written_name);
    if (hub_model) topology.model.source = given.model.source;
    if (hub_tokenizer) topology.data.tokenizer = given.data.tokenizer;
    topology.file = given.file;
    topology.origins = given.origins;
    return topology;
  } catch (const InputError& error) {
    // Drops the line number, which refers to TOML that the user never saw.
    const std::string text = error.what();
    if (!text.starts_with(written_name)) throw;
    throw InputError(std::string(written_name) + text.substr(text.find(": ")));
  }
}

bool names_folder(const Topology& given) {
  if (given.output.dir.empty()) return false;
  return given.origins.contains("output.dir") ||
         given.output.dir != Topology::parse("", given.file).output.dir;
}

void write_nothing(Topology& topology) {
  const auto require_off = [&](const std::string& key, bool asked) {
    if (asked) topology.refuse(key, "needs a folder; set output.dir, as a Runtime has no default");
  };
  const int64_t every = topology.checkpoint.every;
  require_off("checkpoint.every", every > 0 && (every != Topology::Checkpoint().every ||
                                                topology.origins.contains("checkpoint.every")));
  require_off("checkpoint.snapshot_every", topology.checkpoint.snapshot_every > 0);
  require_off("output.export",
              topology.output.export_model && topology.origins.contains("output.export"));
  require_off("output.trace", topology.output.trace.has_value());
  require_off("output.tensorboard", topology.output.tensorboard);
  topology.output.dir.clear();
  topology.output.export_model = false;
  topology.checkpoint.every = 0;
}

/// Nodes may mount files in other places, and have other devices and cores.
bool may_differ(const std::string& key) {
  constexpr std::array keys = {"model.source",     "data.train",          "data.eval",
                               "data.tokenizer",   "output.dir",          "train.threads",
                               "pipeline.device",  "pipeline.device_map", "data.chat_template",
                               "model.lora.source"};
  return std::ranges::count(keys, key) > 0;
}

void require_same(const Topology& mine, const Topology& firsts) {
  for (const std::string& key : differing_keys(mine, firsts)) {
    if (may_differ(key) || (key == "pipeline.schedule" && is_schedule_file(mine.pipeline.schedule)))
      continue;
    mine.refuse(key, fmt::format("is {}, but {} on rank 0; give every rank the same topology",
                                 value_text(mine, key), value_text(firsts, key)));
  }
}

}  // namespace

Topology checked_topology(const Session& session, const Topology& given, bool own_model,
                          bool writes) {
  Topology topology;
  session.together([&] {
    topology = read_back(given);
    if (own_model && topology.output.export_model && topology.origins.contains("output.export")) {
      topology.refuse("output.export",
                      "only a built-in model has a Hugging Face folder; use checkpoints, or "
                      "Runtime::parameter");
    }
    if (own_model) topology.output.export_model = false;
    if (writes ? !names_folder(given) : given.output.dir.empty()) write_nothing(topology);
  });
  const std::string firsts = session.from_first([&] { return topology.to_toml(); });
  session.together([&] {
    if (!session.first()) require_same(topology, Topology::parse(firsts, written_name));
  });
  return topology;
}

}  // namespace actorpp
