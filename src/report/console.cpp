#include "report/console.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/text.hpp"
#include "report/units.hpp"

namespace actorpp::report {
namespace {

constexpr const char* clear_rest_of_line = "\033[K";

/// A user's own samples have no tokens.
std::string speed_text(double tokens_per_second, double step_seconds) {
  return tokens_per_second > 0 ? figure(tokens_per_second) + " tokens/s"
                               : figure(1 / step_seconds) + " steps/s";
}

}  // namespace

Console::Console(std::ostream& stream, bool terminal, int64_t total_steps)
    : stream_(stream), terminal_(terminal), total_steps_(total_steps) {}

// An error that follows must not start in the middle of the progress line.
Console::~Console() {
  if (line_open_) stream_ << '\n' << std::flush;
}

void Console::say(const std::string& line) {
  stream_ << (line_open_ ? "\n" : "") + line + "\n" << std::flush;
  line_open_ = false;
}

void Console::show(const Event& event) {
  if (const auto* step = std::get_if<StepEvent>(&event)) {
    show_step(*step);
  } else if (const auto* resume = std::get_if<ResumeEvent>(&event)) {
    say(fmt::format("resuming after step {}", resume->step));
  } else if (const auto* eval = std::get_if<EvalEvent>(&event);
             eval != nullptr && !eval->metrics.empty()) {
    std::string line = fmt::format("step {}: eval loss {:.4f}", eval->step, eval->loss);
    for (const auto& [name, value] : eval->metrics) line += fmt::format(", {} {:.4g}", name, value);
    say(line);
  } else if (eval != nullptr) {
    say(fmt::format("step {}: eval loss {:.4f}, perplexity {}, accuracy {:.1f}% on {} tokens",
                    eval->step, eval->loss, figure(eval->perplexity), 100 * eval->accuracy,
                    eval->tokens));
  } else if (const auto* move = std::get_if<RebalanceEvent>(&event)) {
    say(fmt::format("step {}: rebalanced layers from {} to {} in {}", move->step, move->from,
                    move->to, seconds_text(move->seconds)));
  } else if (const auto* checkpoint = std::get_if<CheckpointEvent>(&event)) {
    say(fmt::format("step {}: checkpoint written", checkpoint->step));
  } else if (const auto* end = std::get_if<EndEvent>(&event)) {
    say(fmt::format("\n{} after step {} of {}, in {}{}", end->interrupted ? "Stopped" : "Finished",
                    end->step, total_steps_, long_time_text(elapsed_seconds_),
                    end->stopped_early ? ", as the evaluation loss has stopped improving" : ""));
  }
}

void Console::show_step(const StepEvent& step) {
  if (step.skipped && step.loss_scale && step.tokens > 0) {
    say(fmt::format("step {}: skipped, as fp16 overflows at loss scale {}", step.step,
                    *step.loss_scale));
  } else if (step.skipped) {
    say(fmt::format("step {}: skipped, as {}", step.step,
                    step.tokens == 0 ? "it scores no token" : "its gradient norm is not finite"));
  }
  const bool first = elapsed_seconds_ == 0;
  elapsed_seconds_ += step.seconds;
  seconds_ += step.seconds;
  input_tokens_ += step.input_tokens;
  ++steps_;
  // A log grows ever more slowly, down to a line a minute.
  const double pause = terminal_ ? 0.2 : std::clamp(elapsed_seconds_ / 20, 1.0, 60.0);
  if (!first && seconds_ < pause && step.step != total_steps_) return;

  const std::string total = std::to_string(total_steps_);
  std::string line =
      fmt::format("step {:>{}}/{}  loss {:.4f}  norm {}  lr {:.1e}  {}", step.step, total.size(),
                  total, step.loss, figure(step.grad_norm), step.lr,
                  speed_text(static_cast<double>(input_tokens_) / seconds_, seconds_ / steps_));
  // The first step is too slow to predict from.
  if (!first && step.step < total_steps_) {
    const double left = seconds_ / steps_ * static_cast<double>(total_steps_ - step.step);
    line += fmt::format("  {} left", long_time_text(left));
  }
  stream_ << (terminal_ ? "\r" + line + clear_rest_of_line : line + "\n") << std::flush;
  line_open_ = terminal_;
  steps_ = input_tokens_ = 0;
  seconds_ = 0;
}

void Console::show_closing(const std::optional<Profile>& profile) {
  if (!profile) {
    say("No step was timed: the first output.ignore_steps of a start are left out.");
    return;
  }
  say(fmt::format("Steps {} to {}: {}, {} TFLOP/s, {} a step\n", profile->first_step,
                  profile->last_step,
                  speed_text(profile->input_tokens_per_second.value(), profile->step_seconds),
                  figure(profile->tflops), seconds_text(profile->step_seconds)));
  std::vector<std::vector<std::string>> rows = {
      {"stage", "blocks", "compute", "optimizer", "transfer", "wait", "busy", "peak memory"}};
  for (const StageLoad& stage : profile->stages) {
    rows.push_back(
        {std::to_string(rows.size() - 1), fmt::format("{}", fmt::join(stage.blocks, "+")),
         seconds_text(stage.compute_seconds), seconds_text(stage.update_seconds),
         seconds_text(stage.transfer_seconds), seconds_text(stage.wait_seconds),
         percent_text((stage.compute_seconds + stage.update_seconds) / profile->step_seconds),
         bytes_text(static_cast<double>(stage.peak_memory_bytes))});
  }
  say(table_text(rows));
  if (!profile->advice.empty()) say("Advice: " + profile->advice.front());
}

}  // namespace actorpp::report
