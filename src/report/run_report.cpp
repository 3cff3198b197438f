#include "report/run_report.hpp"

#include <optional>

#include "report/files.hpp"
#include "report/metrics.hpp"
#include "report/page.hpp"
#include "store/run_folder.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;

// The profile is saved as the run goes, for the report of one that crashes.
constexpr double first_profile_seconds = 5;
constexpr double profile_every_seconds = 300;

fs::path prepared_metrics(const fs::path& run_dir) {
  make_folder(run_dir);
  return run_dir / report::metrics_file;
}

}  // namespace

RunReport::RunReport(const Topology& topology, const ModelSpec& model, const Layout& layout,
                     std::ostream& console, bool terminal, double concurrent_workers)
    : output_(topology.output),
      train_(topology.train),
      layout_(layout),
      metrics_(prepared_metrics(output_.dir), /*appends=*/true),
      console_(console, terminal, topology.train.steps),
      meter_(topology, model, layout, concurrent_workers),
      next_profile_seconds_(first_profile_seconds) {
  report::drop_unfinished_line(output_.dir / report::metrics_file);
  if (output_.tensorboard) tensorboard_.emplace(output_.dir / report::tensorboard_folder);
}

void RunReport::add_to_trace(const StepEvent& step) {
  if (!output_.trace || step.step < output_.trace->front() || step.step > output_.trace->back())
    return;
  if (!trace_) {
    const fs::path file = output_.dir / report::trace_file;
    // An earlier start's trace is on another clock, so it cannot be continued.
    if (fs::exists(file)) {
      rename_durably(file, output_.dir / fmt::format("trace-before-step-{}.json", step.step));
    }
    trace_.emplace(file, layout_);
  }
  std::vector<std::vector<Span>> spans;
  spans.reserve(step.workers.size());
  for (const WorkerProfile& worker : step.workers) spans.push_back(worker.spans);
  trace_->add_step(step.step, spans);
}

void RunReport::save(const std::optional<report::Profile>& profile) const {
  if (profile)
    write_file_atomically(output_.dir / report::profile_file, report::to_json_text(*profile));
}

void RunReport::save_operators(const report::Ceilings& ceilings) const {
  write_file_atomically(output_.dir / report::operators_file,
                        report::to_json_text(operators_.table(ceilings)));
}

void RunReport::close(const std::optional<report::Profile>& profile) {
  console_.show_closing(profile);
  save(profile);
  if (!operators_.empty()) {
    // Only now, as the measuring would else count in the run's time and in its peak memory.
    save_operators(report::measure_ceilings(layout_.devices.front(), train_));
    console_.say("Operators: " + (output_.dir / report::operators_file).string());
  }
  if (trace_) console_.say("Trace:  " + (output_.dir / report::trace_file).string());
  try {
    console_.say("Report: " + write_html_report(output_.dir).string());
  } catch (const InputError& error) {
    // A file that an earlier start damaged must not fail this run.
    console_.say(fmt::format("No report: {}", error.what()));
  }
}

void RunReport::record(const Event& event) {
  const bool ends = std::holds_alternative<EndEvent>(event);
  const auto profile = ends ? meter_.profile() : std::nullopt;
  metrics_.write(report::event_line(event, profile) + "\n");
  if (tensorboard_) tensorboard_->append(event);
  console_.show(event);
  meter_.add(event);
  if (const auto* step = std::get_if<StepEvent>(&event)) {
    add_to_trace(*step);
    operators_.add(*step);
    if (output_.trace && step->step == output_.trace->back() && !operators_.empty())
      save_operators({});
  }
  if (meter_.measured_seconds() >= next_profile_seconds_) {
    next_profile_seconds_ = meter_.measured_seconds() + profile_every_seconds;
    save(meter_.profile());
  }
  if (ends) close(profile);
}

fs::path write_html_report(const fs::path& run_dir) {
  const report::History history = report::read_history(run_dir / report::metrics_file);
  const auto profile = report::read_profile(run_dir / report::profile_file);
  const fs::path operators_file = run_dir / report::operators_file;
  const auto operators = is_foreign_file(operators_file, report::operators_signature)
                             ? std::nullopt
                             : report::read_operators(operators_file);
  fs::path page = run_dir / report::page_file;
  if (is_foreign_file(page, report::page_signature)) {
    throw InputError(page.string() + ": no run wrote this page, and it would be replaced; move it");
  }
  write_file_atomically(page, report::html_page(fs::canonical(run_dir).filename(), history, profile,
                                                report::read_settings(run_dir), operators));
  return page;
}

}  // namespace actorpp
