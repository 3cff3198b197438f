#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <system_error>

#include "actorpp/error.hpp"
#include "base/text.hpp"
#include "commands/study.hpp"
#include "dsl/parallel.hpp"
#include "dsl/settings.hpp"
#include "plan/explain/describe.hpp"
#include "plan/explain/outlook.hpp"
#include "plan/explain/reasons.hpp"
#include "plan/resolve/devices.hpp"
#include "plan/search/default_layout.hpp"
#include "plan/search/planner.hpp"
#include "runtime/recorded_run.hpp"
#include "spec/precision.hpp"
#include "store/files.hpp"

namespace actorpp::commands {
namespace {

namespace fs = std::filesystem;

constexpr size_t plans_shown = 5;

/// Empty, with a note, where epochs cannot be counted: a plan does not depend on the data.
std::optional<int64_t> planned_steps(const Study& study) {
  try {
    if (!study.topology.train.epochs) return study.topology.train.steps;
    return steps_of_run(study.topology, count_samples(study));
  } catch (const InputError& error) {
    study.notify(fmt::format("the run's hours are unknown, as its epochs cannot be counted: {}",
                             error.what()));
    return std::nullopt;
  }
}

/// A plan, and what is reported beside it.
struct RatedPlan {
  const Plan& plan;
  const std::string& reason;
  double tokens_per_second = 0;
  std::optional<double> utilization;
  std::optional<double> hours;
};

template <class Number>
Json or_null(const std::optional<Number>& number) {
  return number ? Json(*number) : Json();
}

Json plan_json(const RatedPlan& rated) {
  const Plan& plan = rated.plan;
  Json object = layout_json(plan.topology, plan.layout);
  object.update({{"virtual_stages", plan.topology.pipeline.virtual_stages.value()},
                 {"step_seconds", plan.step.seconds()},
                 {"input_tokens_per_second", rated.tokens_per_second},
                 {"mfu", or_null(rated.utilization)},
                 {"hours", or_null(rated.hours)},
                 {"bubble", plan.step.timing.bubble},
                 {"peak_memory_bytes", bytes_json(plan.peak_bytes)},
                 {"overhead_bytes", bytes_json(plan.overhead_bytes)},
                 {"host_memory_bytes", bytes_json(plan.host_bytes)},
                 {"reason", rated.reason}});
  return object;
}

[[noreturn]] void refuse_to_fit(const PlanOptions& options, const Output& output,
                                const Study& study, const Cluster& cluster) {
  const std::optional<Plan> smallest = smallest_plan(study.topology, study.model, cluster);
  if (output.json) {
    print_json(output, {{"fits", false},
                        {"devices_needed", smallest ? Json(smallest->layout.ranks) : Json()},
                        {"plans", Json::array()}});
  }
  throw InputError(
      fmt::format("{}: {}", options.topology.file.string(), no_fit_text(study, cluster, smallest)));
}

void write_topology(Topology topology, const Study& study, int ranks, const fs::path& file) {
  if (std::error_code ignored; fs::equivalent(file, topology.file, ignored)) {
    throw InputError(
        fmt::format("-o: {} is the topology being planned; name another file", file.string()));
  }
  if (is_foreign_file(file, "# Planned for mpirun")) {
    throw InputError(fmt::format("-o: {} exists, and `plan` did not write it; name another file",
                                 file.string()));
  }
  // Left to its default, it follows the new file's name and wherever that is run.
  if (!topology.origins.contains("output.dir")) topology.output.dir.clear();
  const std::string text =
      fmt::format("# Planned for mpirun -n {}{}.\n\n{}", ranks,
                  study.device_bytes ? ", with devices of " + bytes_text(*study.device_bytes) : "",
                  topology.to_toml());
  std::ofstream stream(file);
  stream << text << std::flush;
  if (!stream) {
    throw InputError(fmt::format("-o: {} cannot be written: {}", file.string(),
                                 std::generic_category().message(errno)));
  }
}

std::string context_cell(const Layout& layout) {
  if (layout.sequence_mode == Topology::SequenceMode::None) return "1";
  const std::string mode(dsl::mode_name(layout.sequence_mode));
  return layout.context == 1 ? mode : fmt::format("{}, {}", layout.context, mode);
}

std::string replicas_cell(const Layout& layout) {
  if (layout.expert == 1) return fmt::to_string(layout.replicas);
  return fmt::format("{}, expert {}", layout.replicas, layout.expert);
}

std::string zero_cell(const Layout& layout) {
  if (layout.zero_groups() == 1) return fmt::to_string(layout.zero);
  return fmt::format("{}, group {}", layout.zero, *layout.zero_group);
}

std::string offload_note(const Plan& plan) {
  const std::string offload = describe_offload(plan.topology.parallel.offload);
  if (offload.empty()) return "";
  return ", " + offload +
         (plan.host_bytes > 0
              ? fmt::format(" ({} a rank in host memory)", bytes_text(plan.host_bytes))
              : "");
}

std::string plans_text(const std::vector<RatedPlan>& plans) {
  std::vector<std::vector<std::string>> rows = {{"", "stages", "replicas", "tensor", "sequence",
                                                 "zero", "chunks", "schedule", "step", "tokens/s",
                                                 "MFU", "bubble", "peak memory"}};
  std::string details;
  for (size_t index = 0; index < plans.size(); ++index) {
    const RatedPlan& rated = plans[index];
    const Plan& plan = rated.plan;
    const Layout& layout = plan.layout;
    const int pieces = plan.topology.pipeline.virtual_stages.value();
    rows.push_back({fmt::to_string(index + 1), fmt::to_string(layout.stages()),
                    replicas_cell(layout), fmt::to_string(layout.tensor), context_cell(layout),
                    zero_cell(layout), fmt::to_string(layout.schedule.chunks),
                    layout.schedule.name + (pieces > 1 ? fmt::format(" x{}", pieces) : ""),
                    seconds_text(plan.step.seconds()), count_text(rated.tokens_per_second),
                    rated.utilization ? fmt::format("{:.1f}%", 100 * *rated.utilization) : "-",
                    fmt::format("{:.1f}%", 100 * plan.step.timing.bubble),
                    bytes_text(plan.peak_bytes)});
    const bool recomputes = std::ranges::max(layout.recompute) > 0;
    details += fmt::format("{}. {}\n   layers {}{}{}{}\n", index + 1, rated.reason,
                           list_text(layout.blocks),
                           recomputes ? ", recompute " + list_text(layout.recompute) : "",
                           offload_note(plan), layout.barrier ? "" : ", barrier = false");
  }
  return table_text(rows) + '\n' + details;
}

std::string time_line(const Study& study, const Cluster& cluster, double hours, int64_t steps) {
  const Topology& topology = study.topology;
  const auto shown = [](double value) {
    return value < 100 ? fmt::format("{:.3g}", value) : fmt::format("{:.0f}", value);
  };
  return fmt::format(
      "Time: plan 1 takes {} hours{} for {}, {} tokens, without evaluations and checkpoints.\n",
      shown(hours),
      cluster.hardware.accelerator ? fmt::format(" ({} GPU hours)", shown(hours * cluster.ranks))
                                   : "",
      counted(steps, "step"),
      count_text(static_cast<double>(steps) * topology.train.batch_size *
                 study.model.sample_tokens()));
}

std::string disk_line(const DiskUse& disk) {
  const std::string checkpoints =
      disk.checkpoints == 0
          ? "no checkpoint is written"
          : fmt::format("a checkpoint takes {}, and the run needs room for {} ({})",
                        bytes_text(disk.checkpoint_bytes), disk.checkpoints,
                        bytes_text(disk.checkpoint_bytes * static_cast<double>(disk.checkpoints)));
  return fmt::format(
      "Disk: {}{}.\n", checkpoints,
      disk.export_bytes > 0 ? "; model/ takes " + bytes_text(disk.export_bytes) : "");
}

bool is_replanned(const std::string& key) {
  return is_layout_key(key) && key != "pipeline.hardware" && key != "parallel.transport" &&
         key != "parallel.collectives";
}

}  // namespace

std::vector<std::string> replanned_overrides(const TopologyOptions& options, const Output& output) {
  // The run's own layout, in the file or typed, was for other ranks.
  const Topology given = read_topology(options, options.overrides);
  Topology open = given;
  std::erase_if(open.origins, [](const auto& origin) { return is_replanned(origin.first); });
  open.pipeline = {.device = given.pipeline.device, .hardware = given.pipeline.hardware};
  open.parallel = {.transport = given.parallel.transport,
                   .collectives = given.parallel.collectives,
                   .memory_limit = given.parallel.memory_limit};
  const std::optional<Topology> recorded = RecordedRun(given.output.dir).topology;
  if (asks_for_accelerators(recorded.value_or(given))) open.pipeline.device = "cuda";

  const Study study(std::move(open), options, output);
  const Cluster cluster = cluster_for(study, options.ranks);
  const std::vector<Plan> plans = best_plans(study.topology, study.model, cluster, 1);
  if (plans.empty())
    throw InputError(
        no_fit_text(study, cluster, smallest_plan(study.topology, study.model, cluster)));
  const Plan& best = plans.front();
  std::vector<std::string> overrides = options.overrides;
  for (const std::string& key : differing_keys(given, best.topology)) {
    const std::string value = value_text(best.topology, key);
    // pipeline.chunks replaces a microbatch_size in the file, but not a typed one.
    if (key == "pipeline.microbatch_size") {
      std::erase_if(overrides, [&](const std::string& each) { return each.starts_with(key); });
    } else if (is_replanned(key)) {
      overrides.push_back(fmt::format("{}={}", key, value == "unset" ? "auto" : value));
    }
  }
  output.stream << fmt::format("{}, planned for {}", describe_mode(best.topology, best.layout),
                               cluster.hardware.name);
  return overrides;
}

void plan(const PlanOptions& options, const Output& output) {
  const Study study(options.topology, output);
  const Cluster cluster = cluster_for(study, options.topology.ranks);
  const std::vector<Plan> plans = best_plans(study.topology, study.model, cluster, plans_shown);
  if (plans.empty()) refuse_to_fit(options, output, study, cluster);
  const std::vector<std::string> reasons = explain_plans(study.model, cluster, plans);
  if (options.output) write_topology(plans.front().topology, study, cluster.ranks, *options.output);
  const std::optional<int64_t> steps = planned_steps(study);
  const DiskUse disk = disk_use(study.topology, study.model, steps);
  std::vector<RatedPlan> rated;
  rated.reserve(plans.size());
  for (const Plan& plan : plans) {
    const double seconds = plan.step.seconds();
    rated.push_back(
        {plan, reasons[rated.size()], input_tokens_per_second(study.topology, seconds),
         flops_utilization(study.topology, study.model, cluster.hardware, cluster.ranks, seconds),
         steps ? std::optional(static_cast<double>(*steps) * seconds / 3600) : std::nullopt});
  }

  if (output.json) {
    Json object = {{"fits", true},
                   {"hardware", cluster.hardware.name},
                   {"memory_bytes", bytes_json(cluster.rank_bytes)},
                   {"steps", or_null(steps)},
                   {"checkpoint_bytes", bytes_json(disk.checkpoint_bytes)},
                   {"checkpoints", disk.checkpoints},
                   {"export_bytes", bytes_json(disk.export_bytes)}};
    for (const RatedPlan& each : rated) object["plans"].push_back(plan_json(each));
    print_json(output, object);
    return;
  }
  output.stream << fmt::format(
      "{} parameters in {} on {} of {}{}; times are estimated for {}\n\n",
      count_text(study.model.parameters()), precision_name(study.model.precision),
      counted(cluster.ranks, "rank"), bytes_text(cluster.rank_bytes),
      shares_this_machine(study.topology, study.device_bytes) ? " on this machine" : "",
      cluster.hardware.name);
  output.stream << plans_text(rated) << '\n'
                << (steps ? time_line(study, cluster, *rated.front().hours, *steps) : "")
                << disk_line(disk);
  if (cluster.hardware.accelerator && !study.topology.origins.contains("train.precision")) {
    output.stream
        << "\nThese plans are in fp32, the default. GPUs are several times faster with --set "
           "train.precision=bf16.\n";
  }
  if (const double overhead = plans.front().overhead_bytes; overhead > 0) {
    output.stream << fmt::format(
        "\nPlan 1 leaves {} more for CUDA's context, NCCL's buffers and fragmentation.\n",
        bytes_text(overhead));
  }
  output.stream << (options.output ? fmt::format("\nWrote plan 1 to {}\n", options.output->string())
                                   : "\nAdd -o FILE to write plan 1 as a topology.\n");
}

}  // namespace actorpp::commands
