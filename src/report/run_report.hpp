#pragma once

#include <filesystem>
#include <optional>
#include <ostream>

#include "actorpp/events.hpp"
#include "actorpp/topology.hpp"
#include "mesh/layout.hpp"
#include "report/console.hpp"
#include "report/meter.hpp"
#include "report/operators.hpp"
#include "report/tensorboard.hpp"
#include "report/trace.hpp"
#include "spec/model_spec.hpp"
#include "store/files.hpp"

namespace actorpp {

/// Turns a run's events into metrics.jsonl and a progress line, and at the EndEvent into the
/// closing table, trace.json and report.html. Throws RunError if it cannot write.
class RunReport {
 public:
  /// `topology.train.steps` is resolved. On a terminal the progress line rewrites itself.
  /// `concurrent_workers` is how many workers the cores can serve at once; 0 is all.
  RunReport(const Topology& topology, const ModelSpec& model, const Layout& layout,
            std::ostream& console, bool terminal, double concurrent_workers = 0);

  void record(const Event& event);

 private:
  void add_to_trace(const StepEvent& step);
  void save(const std::optional<report::Profile>& profile) const;
  void save_operators(const report::Ceilings& ceilings) const;
  void close(const std::optional<report::Profile>& profile);

  Topology::Output output_;
  Topology::Train train_;
  Layout layout_;
  LogFile metrics_;
  report::Console console_;
  report::Meter meter_;
  report::OperatorMeter operators_;
  std::optional<TraceWriter> trace_;
  std::optional<report::TensorBoardLog> tensorboard_;
  double next_profile_seconds_;
};

/// Writes `run_dir`/report.html from the files there, and returns its path. Throws InputError.
std::filesystem::path write_html_report(const std::filesystem::path& run_dir);

}  // namespace actorpp
