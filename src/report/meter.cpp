#include "report/meter.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "base/text.hpp"
#include "plan/explain/advice.hpp"
#include "plan/explain/describe.hpp"
#include "plan/explain/outlook.hpp"
#include "plan/resolve/split.hpp"

namespace actorpp::report {
namespace {

std::string describe(const Topology& topology, const ModelSpec& model, const Layout& layout) {
  return fmt::format("{}, {} parameters · {} · {}, {} · batch {} × {} tokens", model.family,
                     count_text(static_cast<double>(model.parameters())),
                     describe_mode(topology, layout), layout.schedule.name,
                     counted(layout.schedule.chunks, "chunk"), topology.train.batch_size,
                     topology.data.seq_len);
}

/// Moves a running mean by the newest value's `weight`.
void blend(WorkerProfile& mean, const WorkerProfile& newest, double weight) {
  const auto pull = [&](double& to, double value) { to += (value - to) * weight; };
  pull(mean.compute_seconds, newest.compute_seconds);
  pull(mean.transfer_seconds, newest.transfer_seconds);
  pull(mean.update_seconds, newest.update_seconds);
  for (const LayerSeconds& layer : newest.layers) {
    auto found = std::ranges::find(mean.layers, layer.layer, &LayerSeconds::layer);
    if (found == mean.layers.end()) found = mean.layers.insert(found, layer);
    pull(found->forward, layer.forward);
    pull(found->backward_input, layer.backward_input);
    pull(found->backward_weight, layer.backward_weight);
  }
}

}  // namespace

Meter::Meter(Topology topology, ModelSpec model, Layout layout, double concurrent_workers)
    : topology_(std::move(topology)),
      model_(std::move(model)),
      layout_(std::move(layout)),
      concurrent_workers_(concurrent_workers),
      workers_(layout_.workers()) {}

void Meter::add(const Event& event) {
  if (const auto* step = std::get_if<StepEvent>(&event)) add_step(*step);
  if (const auto* move = std::get_if<RebalanceEvent>(&event)) moved_blocks_ = move->to;
  if (std::holds_alternative<EvalEvent>(event)) after_evaluation_ = true;
}

void Meter::add_step(const StepEvent& step) {
  if (moved_blocks_) {
    set_blocks(layout_, *std::exchange(moved_blocks_, std::nullopt), topology_.pipeline.recompute);
    workers_.assign(layout_.workers(), {});
    load_steps_ = 0;
  }
  const bool after_evaluation = std::exchange(after_evaluation_, false);
  if (++seen_steps_ <= topology_.output.ignore_steps) return;

  if (first_step_ == 0) first_step_ = step.step;
  last_step_ = step.step;
  tokens_ += step.tokens;
  input_tokens_ += step.input_tokens;
  seconds_ += step.seconds;
  // The seconds of a step include an evaluation before it, which would pass for waiting.
  if (!after_evaluation || load_steps_ == 0) add_loads(step);
  for (size_t worker = 0; worker < step.workers.size(); ++worker) {
    int64_t& peak = workers_.at(worker).peak_memory_bytes;
    peak = std::max(peak, step.workers[worker].peak_memory_bytes);
  }
  if (!step.workers.empty() && !step.workers[0].spans.empty()) keep_timeline(step);
}

void Meter::add_loads(const StepEvent& step) {
  const double weight = 1.0 / static_cast<double>(++load_steps_);
  step_seconds_ += (step.seconds - step_seconds_) * weight;
  for (size_t worker = 0; worker < step.workers.size(); ++worker) {
    blend(workers_.at(worker), step.workers[worker], weight);
  }
}

void Meter::keep_timeline(const StepEvent& step) {
  Timeline timeline{.step = step.step, .blocks = layout_.blocks};
  double origin = std::numeric_limits<double>::infinity();
  for (int stage = 0; stage < layout_.stages(); ++stage) {
    const auto& spans =
        timeline.stages.emplace_back(step.workers.at(layout_.worker(stage, 0)).spans);
    if (!spans.empty()) origin = std::min(origin, spans[0].begin);
  }
  for (std::vector<Span>& spans : timeline.stages) {
    for (Span& span : spans) {
      span = {span.action, span.begin - origin, span.end - origin};
      timeline.seconds = std::max(timeline.seconds, span.end);
    }
  }
  timeline_ = thinned(std::move(timeline));
}

std::vector<StageLoad> Meter::stage_loads() const {
  std::vector<StageLoad> stages(layout_.stages());
  for (int piece = 0; piece < layout_.schedule.pieces(); ++piece) {
    stages[layout_.schedule.stage_of_piece[piece]].blocks.push_back(layout_.blocks.at(piece));
  }
  for (int worker = 0; worker < layout_.workers(); ++worker) {
    const WorkerProfile& mean = workers_[worker];
    StageLoad& stage = stages[layout_.stage_of(worker)];
    stage.compute_seconds += mean.compute_seconds / layout_.pipeline_groups();
    stage.update_seconds += mean.update_seconds / layout_.pipeline_groups();
    stage.transfer_seconds += mean.transfer_seconds / layout_.pipeline_groups();
    stage.peak_memory_bytes = std::max(stage.peak_memory_bytes, mean.peak_memory_bytes);
  }
  for (StageLoad& stage : stages) {
    stage.wait_seconds = std::max(
        0.0, step_seconds_ - stage.compute_seconds - stage.update_seconds - stage.transfer_seconds);
  }
  return stages;
}

void Meter::add_review(Profile& profile) const {
  StepReview review = review_step(topology_, model_, layout_, workers_, concurrent_workers_);
  profile.predicted = thinned({.blocks = layout_.blocks,
                               .seconds = review.predicted_seconds,
                               .stages = std::move(review.predicted_spans)});
  profile.advice = std::move(review.advice);
  for (int worker = 0; worker < layout_.workers(); ++worker) {
    double& bytes = profile.stages[layout_.stage_of(worker)].predicted_memory_bytes;
    bytes = std::max(bytes, review.predicted_peak_memory_bytes.at(layout_.rank_of(worker)));
  }
}

std::optional<Profile> Meter::profile() const {
  if (seconds_ <= 0) return std::nullopt;
  const double flops = sample_flops(model_) /
                       static_cast<double>(model_.sequences * topology_.data.seq_len) *
                       static_cast<double>(input_tokens_);
  Profile profile{.description = describe(topology_, model_, layout_),
                  .first_step = first_step_,
                  .last_step = last_step_,
                  .tokens_per_second = static_cast<double>(tokens_) / seconds_,
                  .input_tokens_per_second = static_cast<double>(input_tokens_) / seconds_,
                  .tflops = flops / seconds_ / 1e12,
                  .step_seconds = step_seconds_,
                  .stages = stage_loads(),
                  .measured = timeline_};
  try {
    add_review(profile);
  } catch (const std::exception& error) {
    // A failure in the simulator must not end the run.
    profile.advice = {fmt::format("The simulator could not review this run: {}", error.what())};
  }
  return profile;
}

}  // namespace actorpp::report
