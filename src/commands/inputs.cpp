#include <fmt/format.h>

#include <string_view>

#include "actorpp/error.hpp"
#include "commands/study.hpp"
#include "data/batches.hpp"
#include "data/hub.hpp"
#include "plan/explain/outlook.hpp"
#include "store/model_folder.hpp"

namespace actorpp::commands {
namespace {

/// False for a folder with a pretrained model's config and no weights, as one has for planning. A
/// hub's weights are not downloaded.
bool check_weights(const Study& study) {
  const Topology::Model& model = study.topology.model;
  const bool is_local = !model.random_init && model.source.starts_with('/');
  const std::optional<bool> separate_head =
      is_local ? has_separate_head(study.model_folder) : std::nullopt;
  const ModelSpec spec = separate_head
                             ? describe_model(study.topology, study.model_folder, separate_head)
                             : study.model;
  const auto base =
      separate_head ? open_model_folder(study.model_folder, spec, study.notify) : nullptr;
  if (model.lora && !model.lora->source.empty())
    check_adapter_folder(model.lora->source, spec, base.get());
  return !is_local || separate_head.has_value();
}

int64_t samples_for(DataUse use, const Study& study) {
  const std::string prepared =
      prepare_data(study.topology, use, study.model, study.model_folder, study.notify);
  return Batches(study.topology, use, study.model, prepared).samples();
}

std::optional<int64_t> check_data(const Study& study) {
  const Topology& topology = study.topology;
  std::optional<int64_t> samples;
  if (topology.data.random || !topology.data.train.empty()) {
    samples = count_samples(study);
    steps_of_run(topology, samples);
  } else {
    study.notify("data.train is not set, so this topology serves every command but `run`");
  }
  require_evaluation(topology, has_data(topology.data, DataUse::Eval));
  if (has_data(topology.data, DataUse::Eval)) samples_for(DataUse::Eval, study);
  return samples;
}

}  // namespace

int64_t count_samples(const Study& study) { return samples_for(DataUse::Train, study); }

std::optional<int64_t> check_inputs(const Study& study) {
  const Topology& topology = study.topology;
  if (!topology.data.train.empty()) require_data_files(topology, DataUse::Train);
  if (!topology.data.eval.empty()) require_data_files(topology, DataUse::Eval);
  const bool lacks_tokenizer =
      fetch_tokenizer(topology, study.model_folder, study.notify).empty() &&
      !tokenizes_as_bytes(topology);
  if (check_weights(study)) return check_data(study);

  study.notify(
      fmt::format(R"({} has no safetensors weights; `run` needs them, or model.init = "random")",
                  topology.model.source));
  try {
    return check_data(study);
  } catch (const InputError& error) {
    // The tokenizer will come with the weights.
    const std::string_view text = error.what();
    if (!lacks_tokenizer || text.find("data.tokenizer: ") == std::string_view::npos) throw;
    study.notify("it has no tokenizer either, so the data's text is not checked");
    return std::nullopt;
  }
}

}  // namespace actorpp::commands
