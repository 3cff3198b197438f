#include "report/metrics.hpp"

#include <fmt/format.h>

#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>
#include <string>

#include "actorpp/error.hpp"

namespace actorpp::report {
namespace {

// nlohmann writes the shortest digits that read back exactly, and null for NaN and the infinities.
using Json = nlohmann::ordered_json;

struct EventLine {
  const std::optional<Profile>& profile;

  Json operator()(const StartEvent& start) const {
    return {{"event", "start"},       {"ranks", start.ranks},       {"pids", start.pids},
            {"stages", start.stages}, {"replicas", start.replicas}, {"layers", start.layers},
            {"tensor", start.tensor}, {"sequence", start.sequence}, {"expert", start.expert}};
  }
  Json operator()(const ResumeEvent& resume) const {
    return {{"event", "resume"}, {"step", resume.step}};
  }
  Json operator()(const StepEvent& step) const {
    Json line = {{"event", "step"},         {"step", step.step},
                 {"loss", step.loss},       {"grad_norm", step.grad_norm},
                 {"lr", step.lr},           {"tokens", step.tokens},
                 {"seconds", step.seconds}, {"input_tokens", step.input_tokens}};
    if (step.loss_scale) line["loss_scale"] = *step.loss_scale;
    if (step.balance_loss) line["balance_loss"] = *step.balance_loss;
    for (const auto& [name, value] : step.metrics) line[name] = value;
    // A model's first layer is its embedding, and users count the blocks.
    for (const auto& [layer, tokens] : step.expert_load) {
      line["expert_load"][std::to_string(layer - 1)] = tokens;
    }
    if (step.skipped) line["skipped"] = true;
    return line;
  }
  Json operator()(const EvalEvent& eval) const {
    Json line = {{"event", "eval"},           {"step", eval.step},
                 {"loss", eval.loss},         {"perplexity", eval.perplexity},
                 {"accuracy", eval.accuracy}, {"tokens", eval.tokens}};
    for (const auto& [name, value] : eval.metrics) line[name] = value;
    return line;
  }
  Json operator()(const RebalanceEvent& move) const {
    return {{"event", "rebalance"},
            {"step", move.step},
            {"from", move.from},
            {"to", move.to},
            {"seconds", move.seconds}};
  }
  Json operator()(const CheckpointEvent& checkpoint) const {
    return {{"event", "checkpoint"}, {"step", checkpoint.step}, {"seconds", checkpoint.seconds}};
  }
  Json operator()(const EndEvent& end) const {
    Json line = {{"event", "end"},
                 {"step", end.step},
                 {"tokens_per_second", profile ? Json(profile->tokens_per_second) : Json()},
                 {"input_tokens_per_second",
                  profile ? Json(profile->input_tokens_per_second.value()) : Json()},
                 {"tflops", profile ? Json(profile->tflops) : Json()},
                 {"peak_memory_bytes", end.peak_memory_bytes},
                 {"by_stage", Json::array()}};
    for (const StageLoad& stage : profile ? profile->stages : std::vector<StageLoad>()) {
      line["by_stage"].push_back({{"compute_seconds", stage.compute_seconds},
                                  {"update_seconds", stage.update_seconds},
                                  {"transfer_seconds", stage.transfer_seconds},
                                  {"wait_seconds", stage.wait_seconds},
                                  {"peak_memory_bytes", stage.peak_memory_bytes}});
    }
    for (const HeldBytes& held : end.held) {
      line["held_bytes"].push_back({{"parameters", held.parameters},
                                    {"gradients", held.gradients},
                                    {"optimizer", held.optimizer},
                                    {"offloaded", held.offloaded}});
    }
    if (end.interrupted) line["interrupted"] = true;
    if (end.stopped_early) line["stopped_early"] = true;
    return line;
  }
};

double number_in(const Json& line, const char* key) {
  const Json& value = line.at(key);
  return value.is_null() ? std::numeric_limits<double>::quiet_NaN() : value.get<double>();
}

template <class Entry>
void forget_from(double step, std::vector<Entry>& entries) {
  while (!entries.empty() && entries.back().step >= step) entries.pop_back();
}

void add_line(const Json& line, History& history) {
  const std::string event = line.at("event");
  if (event == "start") history.end.reset();
  if (event == "end") {
    history.end = {.step = line.at("step"),
                   .interrupted = line.value("interrupted", false),
                   .stopped_early = line.value("stopped_early", false)};
  }
  if (event == "rebalance") {
    history.moves.push_back({line.at("step"), line.at("from"), line.at("to")});
  }
  if (event == "eval") {
    forget_from(line.at("step"), history.eval_loss);
    history.eval_loss.push_back({line.at("step"), number_in(line, "loss")});
  }
  if (event == "step") {
    const double step = line.at("step");
    forget_from(step, history.eval_loss);
    forget_from(step, history.moves);
    const auto extend = [&](std::vector<Point>& curve, const char* key, double divisor = 1) {
      forget_from(step, curve);
      if (line.contains(key)) curve.push_back({step, number_in(line, key) / divisor});
    };
    const double seconds = number_in(line, "seconds");
    extend(history.loss, "loss");
    extend(history.balance_loss, "balance_loss");
    const Json load = line.value("expert_load", Json::object());
    for (const auto& [block, tokens] : load.items()) {
      history.expert_load[Json::parse(block).get<int>()] = tokens.get<std::vector<int64_t>>();
    }
    extend(history.lr, "lr");
    extend(history.grad_norm, "grad_norm");
    extend(history.tokens_per_second, "tokens", seconds);
    extend(history.input_tokens_per_second, "input_tokens", seconds);
  }
}

}  // namespace

std::string event_line(const Event& event, const std::optional<Profile>& profile) {
  return std::visit(EventLine{profile}, event).dump(-1, ' ', false, Json::error_handler_t::replace);
}

void drop_unfinished_line(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary | std::ios::ate);
  const std::streamoff size = stream.tellg();
  std::streamoff whole = size;
  while (whole > 0 && stream.seekg(whole - 1).peek() != '\n') --whole;
  std::error_code error;
  if (whole < size) std::filesystem::resize_file(file, whole, error);
  if (error) throw RunError(fmt::format("cannot write {}: {}", file.string(), error.message()));
}

History read_history(const std::filesystem::path& file, Damage damage) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream) {
    throw InputError(
        fmt::format("cannot open {}; name a run's folder, its output.dir", file.string()));
  }
  History history;
  int64_t number = 0;
  for (std::string line; std::getline(stream, line);) {
    ++number;
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    try {
      add_line(Json::parse(line), history);
    } catch (const Json::exception&) {
      // A last line was cut off by a crash, or is being written.
      if (stream.eof() || damage == Damage::PassOver) continue;
      throw InputError(
          fmt::format("{}:{}: this is no event; delete the line", file.string(), number));
    }
  }
  return history;
}

}  // namespace actorpp::report
