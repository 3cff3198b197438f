#include "actorpp/simulate.hpp"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <sstream>

#include "actorpp/error.hpp"
#include "actorpp/front_end.hpp"
#include "base/text.hpp"
#include "commands/study.hpp"
#include "cost/traffic.hpp"
#include "plan/explain/fit.hpp"
#include "plan/explain/outlook.hpp"
#include "plan/resolve/devices.hpp"
#include "plan/resolve/resolve.hpp"
#include "plan/search/default_layout.hpp"
#include "report/files.hpp"
#include "report/trace.hpp"
#include "runtime/gemm_choice.hpp"
#include "runtime/layer_timing.hpp"
#include "sim/forecast.hpp"
#include "sim/timeline.hpp"

namespace actorpp::commands {
namespace {

constexpr int most_rows = 32;
constexpr int most_timed_workers = 4;

Json timing_json(const Timing& timing, const std::vector<double>& peak_in_flight) {
  Json object = {{"makespan", timing.makespan},
                 {"span", timing.span},
                 {"bubble", timing.bubble},
                 {"peak_in_flight", peak_in_flight}};
  if (timing.period) object["period"] = *timing.period;
  return object;
}

/// Every pipeline group has the same timeline.
void write_trace(const SimulateOptions& options, const Layout& layout, const Timing& timing) {
  if (!options.trace) return;
  std::vector<std::vector<Span>> spans;
  for (const std::vector<Span>& stage : timing.spans)
    spans.insert(spans.end(), layout.pipeline_groups(), stage);
  if (is_foreign_file(*options.trace, report::trace_signature)) {
    throw InputError(fmt::format("--trace: {} exists, and is no trace of ours; name another file",
                                 options.trace->string()));
  }
  try {
    TraceWriter(*options.trace, layout).add_step(1, spans);
  } catch (const RunError& error) {
    throw InputError(fmt::format("--trace: {}", error.what()));
  }
}

/// A row for each rank, or for an even sample of very many.
std::string ranks_table(int ranks, std::vector<std::string> heading,
                        const std::function<std::vector<std::string>(int rank)>& row) {
  std::vector<std::vector<std::string>> rows = {std::move(heading)};
  const int shown = std::min(ranks, most_rows);
  for (int64_t index = 0; index < shown; ++index) {
    rows.push_back(row(static_cast<int>(index * (ranks - 1) / std::max(1, shown - 1))));
  }
  return table_text(rows) + '\n';
}

PieceCost parse_costs(const std::string& given) {
  std::istringstream words(given + ",");
  PieceCost cost;
  bool valid = true;
  for (double* part :
       {&cost.forward, &cost.backward_input, &cost.backward_weight, &cost.transfer}) {
    std::string word;
    std::getline(words, word, ',');
    word = plain_decimal(word).value_or("");
    const std::errc error = std::from_chars(word.data(), word.data() + word.size(), *part).ec;
    valid = valid && error == std::errc() && *part >= 0 && *part <= 1e15;
  }
  if (!valid || words.peek() != EOF ||
      cost.forward + cost.backward_input + cost.backward_weight == 0) {
    throw InputError(fmt::format(
        "--costs: expected F,B,W,C as in 1,1,1,0: four numbers from 0 to 1e15, and some time in F, "
        "B or W; got {:?}",
        given));
  }
  return cost;
}

Schedule bare_schedule(const SimulateOptions& options, const PieceCost& whole_share) {
  const std::string name = options.schedule.value_or("1f1b");
  ScheduleRequest request{.virtual_stages = options.virtual_stages,
                          .memory_limit = options.max_in_flight,
                          .whole_share = whole_share,
                          .barrier = !options.no_barrier};
  if (is_schedule_file(name)) {
    const Schedule written = read_schedule_csv(name);
    request.stages = options.stages.value_or(written.stages());
    request.chunks = options.chunks.value_or(written.chunks);
  } else if (options.stages && options.chunks) {
    request.stages = *options.stages;
    request.chunks = *options.chunks;
  } else {
    throw InputError("simulate: name a topology file, or give --stages and --chunks");
  }
  return make_schedule(name, request);
}

void simulate_bare(const SimulateOptions& options, const Output& output) {
  const TopologyOptions& given = options.topology;
  if (given.hardware || given.memory || !given.overrides.empty() || given.ranks != 1) {
    throw InputError("simulate: --hardware, --memory, --set and -n need a topology file; name one");
  }
  const double limit = options.max_in_flight.value_or(max_chunks);
  if (limit <= 0) {
    throw InputError(fmt::format("--max-in-flight: expected a number above 0, got {}", limit));
  }
  const PieceCost whole_share = parse_costs(options.costs.value_or("1,1,1,0"));
  Layout layout{.schedule = bare_schedule(options, whole_share)};
  layout.ranks = layout.stages();
  const Schedule& schedule = layout.schedule;
  const auto run = options.no_barrier ? simulate_without_barrier : actorpp::simulate;
  const Timing timing = run(schedule, equal_piece_costs(schedule.stage_of_piece, whole_share));
  const std::vector<double> in_flight =
      peak_in_flight(schedule, equal_piece_costs(schedule.stage_of_piece));
  if (const double most = std::ranges::max(in_flight); most > limit + 1e-6) {
    throw InputError(
        fmt::format("--max-in-flight is {}, but {} holds {} here; raise it, or use --schedule auto",
                    limit, schedule.name, most));
  }
  write_trace(options, layout, timing);

  if (output.json) {
    Json object = {{"schedule", schedule.name},
                   {"stages", schedule.stages()},
                   {"chunks", schedule.chunks},
                   {"stage_of_piece", schedule.stage_of_piece}};
    object.update(timing_json(timing, in_flight));
    print_json(output, object);
    return;
  }
  output.stream << fmt::format(
      "{}: {}, {}, {}\nMakespan {:.6g}, span {:.6g}{}, bubble {:.2f}%\n", schedule.name,
      counted(schedule.stages(), "stage"), counted(schedule.pieces(), "piece"),
      counted(schedule.chunks, "chunk"), timing.makespan, timing.span,
      timing.period ? fmt::format(", period {:.6g}", *timing.period) : "", 100 * timing.bubble);
  output.stream << ranks_table(layout.ranks, {"rank", "busy", "peak in flight"}, [&](int rank) {
    return std::vector{fmt::to_string(rank), fmt::format("{:.6g}", timing.busy[rank]),
                       fmt::format("{:.4g}", in_flight[rank])};
  });
  output.stream << draw_timeline(timing.spans);
}

struct Basis {
  Costs costs;
  std::string source;
};

Basis find_costs(const Study& study, const WorkerParts& parts, const Layout& layout) {
  const auto estimated = [&](const Hardware& hardware) {
    return Basis{layout_costs(study.topology, parts.busiest(), hardware, extent_of(layout)),
                 "estimated for " + hardware.name};
  };
  if (!shares_this_machine(study.topology, std::nullopt))
    return estimated(assumed_hardware(study.topology));
  if (study.model.transformers) return estimated({});  // their layers cannot run apart

  const int cores = node_cores();
  const int threads = worker_threads(study.topology, layout.workers(), cores);
  use_gemms(choose_gemms(study.topology.train.precision, study.notify));
  const auto restore =
      c10::make_scope_exit([callers = at::get_num_threads()] { at::set_num_threads(callers); });
  at::set_num_threads(threads);
  const int concurrent = std::clamp(cores / threads, 1, layout.workers());
  std::optional<Costs> timed =
      time_layers(study.topology, study.model, layout, std::min(concurrent, most_timed_workers));
  if (!timed) {
    study.notify("these layers are too large to time on this machine; --hardware names another");
    return estimated({});
  }
  timed->concurrent_workers = concurrent;
  return {with_traffic(std::move(*timed), study.topology, parts.busiest(), {}, extent_of(layout)),
          fmt::format("timed on this machine, {} with {} each on {}",
                      counted(layout.workers(), "worker"), counted(threads, "thread"),
                      counted(cores, "core"))};
}

struct AxisReport {
  std::string name;
  std::string link;  // "within a host", "between hosts" or "host memory"
  Exchange sent;
};

/// The axes that carry anything.
std::vector<AxisReport> report_traffic(const Links& links, const ByAxis<Exchange>& traffic) {
  const auto reach = [](const GroupLink& link) {
    return link.within_node ? "within a host" : "between hosts";
  };
  std::vector<AxisReport> axes = {
      {"pipeline", reach(links.stages), traffic[TrafficAxis::Pipeline]},
      {"tensor", reach(links.tensor), traffic[TrafficAxis::Tensor]},
      {"sequence", reach(links.context), traffic[TrafficAxis::Context]},
      {"expert", reach(links.expert), traffic[TrafficAxis::Expert]},
      {"replicas", reach(links.replicate.within_node ? links.data_parallel : links.replicate),
       traffic[TrafficAxis::Replicas]},
      {"offload", "host memory", traffic[TrafficAxis::Offload]}};
  std::erase_if(axes, [](const AxisReport& axis) { return axis.sent.bytes == 0; });
  return axes;
}

std::string traffic_table(const std::vector<AxisReport>& axes) {
  if (axes.empty()) return "";
  std::vector<std::vector<std::string>> rows = {
      {"traffic", "link", "a worker sends", "not hidden"}};
  for (const auto& [name, link, sent] : axes) {
    rows.push_back(
        {name, link, bytes_text(sent.bytes), sent.seconds > 0 ? seconds_text(sent.seconds) : "-"});
  }
  return table_text(rows) + "\n";
}

/// The flags that stand for keys.
TopologyOptions flagged_options(const SimulateOptions& options) {
  if (options.costs || options.max_in_flight) {
    throw InputError(
        "simulate: --costs and --max-in-flight take the place of a topology file; "
        "leave out the file, or them");
  }
  TopologyOptions result = options.topology;
  const auto set = [&](const char* key, const auto& value) {
    if (value) result.overrides.push_back(fmt::format("pipeline.{}={}", key, *value));
  };
  set("schedule", options.schedule);
  set("stages", options.stages);
  set("chunks", options.chunks);
  set("virtual_stages", options.virtual_stages);
  if (options.no_barrier) result.overrides.emplace_back("pipeline.barrier=false");
  return result;
}

std::string step_parts_text(const Forecast& forecast) {
  const double pipeline = forecast.timing.makespan;
  if (forecast.timing.period) return "the period, while no step is clipped";
  return fmt::format("{} pipeline, {} reduction and update", seconds_text(pipeline),
                     seconds_text(forecast.seconds - pipeline));
}

}  // namespace

void simulate(const SimulateOptions& options, const Output& output) {
  if (options.topology.file.empty()) return simulate_bare(options, output);
  Study study(flagged_options(options), output);
  plan_default_layout(study, options.topology.ranks);
  const Layout layout = resolve_layout(study.topology, study.model, options.topology.ranks);
  resolve_offload(study, layout);
  const WorkerParts parts(study.model, study.topology.parallel);
  const Basis basis = find_costs(study, parts, layout);
  const MemoryModel memory(study.topology, parts, on_accelerators(layout.devices));
  const Forecast forecast = forecast_step(memory, layout, basis.costs);
  const Fit fit = judge_fit(study.topology, memory, layout, study.device_bytes);
  const std::vector<AxisReport> traffic = report_traffic(basis.costs.links, forecast.traffic);
  const Timing& timing = forecast.timing;
  const double speed = input_tokens_per_second(study.topology, forecast.seconds);
  write_trace(options, layout, timing);

  if (output.json) {
    Json object = layout_json(study.topology, layout);
    object.update(timing_json(timing, forecast.peak_in_flight));
    object.update({{"step_seconds", forecast.seconds},
                   {"tokens_per_second", speed},
                   {"input_tokens_per_second", speed},
                   {"peak_memory_bytes", bytes_json(forecast.peak_bytes)},
                   {"costs", basis.source},
                   {"traffic", Json::object()}});
    object.update(fit_json(study.topology, fit));
    for (const AxisReport& axis : traffic) {
      object["traffic"][axis.name] = {{"bytes", bytes_json(axis.sent.bytes)},
                                      {"exposed_seconds", axis.sent.seconds},
                                      {"link", axis.link}};
    }
    print_json(output, object);
    return;
  }
  output.stream << describe_layout(study.topology, study.model, layout) << fit.text
                << fmt::format(
                       "Costs:    {}\nStep:     {} ({}), bubble "
                       "{:.1f}%, {} tokens/s\n",
                       basis.source, seconds_text(forecast.seconds), step_parts_text(forecast),
                       100 * timing.bubble, count_text(speed));
  output.stream << traffic_table(traffic);
  output.stream << ranks_table(
      layout.ranks, {"rank", "peak in flight", "peak memory"}, [&](int rank) {
        return std::vector{fmt::to_string(rank),
                           fmt::format("{:.3g}", forecast.peak_in_flight[rank]),
                           bytes_text(forecast.peak_bytes[rank])};
      });
  output.stream << draw_timeline(timing.spans);
}

}  // namespace actorpp::commands
