#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <system_error>

#include "actorpp/error.hpp"
#include "cli/commands.hpp"
#include "cli/console.hpp"
#include "cli/study.hpp"
#include "dsl/parallel.hpp"
#include "plan/axes.hpp"
#include "plan/describe.hpp"
#include "plan/devices.hpp"
#include "plan/planner.hpp"
#include "plan/reasons.hpp"
#include "plan/text.hpp"
#include "spec/precision.hpp"

namespace actorpp::cli {
namespace {

namespace fs = std::filesystem;

constexpr size_t plans_shown = 5;

/// With neither flag and no GPU in the topology, the ranks share this machine.
bool plans_for_this_machine(const PlanOptions& options, const Topology& topology) {
  return !options.memory && !options.hardware && !asks_for_accelerators(topology);
}

Cluster describe_cluster(const PlanOptions& options, const Topology& topology) {
  Cluster cluster{.ranks = options.topology.ranks};
  if (cluster.ranks > max_workers) {
    throw InputError(fmt::format("-n is {}, and the limit is {}", cluster.ranks, max_workers));
  }
  if (plans_for_this_machine(options, topology)) {
    cluster.rank_bytes = static_cast<double>(host_memory_bytes()) / cluster.ranks;
    cluster.concurrent_workers = host_cores();
    return cluster;
  }
  cluster.hardware =
      options.hardware ? load_hardware(*options.hardware) : assumed_hardware(topology);
  const auto bytes = options.memory ? parse_bytes(*options.memory) : cluster.hardware.memory_bytes;
  if (!bytes) {
    throw InputError(
        options.memory
            ? fmt::format(
                  "--memory: expected a size with its unit, such as 80GB or 512MiB; got {:?}",
                  *options.memory)
            : cluster.hardware.name + R"( gives no memory; add memory = "80GB", or use --memory)");
  }
  cluster.rank_bytes = static_cast<double>(*bytes);
  return cluster;
}

Json plan_json(const Plan& plan, const std::string& reason) {
  Json object = layout_json(plan.topology, plan.layout);
  object.update({{"virtual_stages", plan.topology.pipeline.virtual_stages.value()},
                 {"step_seconds", plan.step.seconds()},
                 {"bubble", plan.step.timing.bubble},
                 {"peak_memory_bytes", bytes_json(plan.peak_bytes)},
                 {"overhead_bytes", bytes_json(plan.overhead_bytes)},
                 {"host_memory_bytes", bytes_json(plan.host_bytes)},
                 {"reason", reason}});
  return object;
}

[[noreturn]] void refuse_to_fit(const PlanOptions& options, const Study& study,
                                const Cluster& cluster) {
  const std::optional<Plan> smallest = smallest_plan(study.topology, study.model, cluster);
  if (options.topology.json) {
    print_json({{"fits", false},
                {"devices_needed", smallest ? Json(smallest->layout.ranks) : Json()},
                {"plans", Json::array()}});
  }
  const std::string cure =
      smallest ? fmt::format("{} would, with {} on the fullest: {}",
                             counted(smallest->layout.ranks, "device"),
                             bytes_text(smallest->peak_bytes + smallest->overhead_bytes),
                             describe_mode(smallest->topology, smallest->layout))
               : fmt::format(
                     "No number of such devices would: divided along every axis, the fullest still "
                     "needs {}. Use larger devices, a shorter data.seq_len, or [model.lora]",
                     bytes_text(least_rank_bytes(study.topology, study.model, cluster)));
  throw InputError(fmt::format("{}: no layout fits {} of {} in {}. {}",
                               options.topology.file.string(), counted(cluster.ranks, "device"),
                               bytes_text(cluster.rank_bytes),
                               precision_name(study.model.precision), cure));
}

void write_topology(Topology topology, int ranks, const fs::path& file) {
  if (std::error_code ignored; fs::equivalent(file, topology.file, ignored)) {
    throw InputError(
        fmt::format("-o: {} is the topology being planned; name another file", file.string()));
  }
  // Left to its default, it follows the new file's name and wherever that is run.
  if (!topology.origins.contains("output.dir")) topology.output.dir.clear();
  const std::string text =
      fmt::format("# Planned for mpirun -n {}.\n\n{}", ranks, topology.to_toml());
  std::ofstream stream(file);
  stream << text << std::flush;
  if (!stream) {
    throw InputError(fmt::format("-o: {} cannot be written: {}", file.string(),
                                 std::generic_category().message(errno)));
  }
}

std::string sequence_cell(const Layout& layout) {
  if (layout.sequence_mode == Topology::SequenceMode::None) return "1";
  const std::string mode(dsl::mode_name(layout.sequence_mode));
  return layout.sequence == 1 ? mode : fmt::format("{}, {}", layout.sequence, mode);
}

std::string offload_note(const Plan& plan) {
  const std::string offload = describe_offload(plan.topology.parallel.offload);
  if (offload.empty()) return "";
  return ", " + offload +
         (plan.host_bytes > 0
              ? fmt::format(" ({} a rank in host memory)", bytes_text(plan.host_bytes))
              : "");
}

void print_plans(const std::vector<Plan>& plans, const std::vector<std::string>& reasons) {
  std::vector<std::vector<std::string>> rows = {{"", "stages", "replicas", "tensor", "sequence",
                                                 "zero", "chunks", "schedule", "step", "bubble",
                                                 "peak memory"}};
  std::string details;
  for (size_t index = 0; index < plans.size(); ++index) {
    const Plan& plan = plans[index];
    const Layout& layout = plan.layout;
    const int pieces = plan.topology.pipeline.virtual_stages.value();
    rows.push_back(
        {fmt::to_string(index + 1), fmt::to_string(layout.stages()),
         fmt::to_string(layout.replicas), fmt::to_string(layout.tensor), sequence_cell(layout),
         fmt::to_string(layout.zero), fmt::to_string(layout.schedule.chunks),
         layout.schedule.name + (pieces > 1 ? fmt::format(" x{}", pieces) : ""),
         seconds_text(plan.step.seconds()), fmt::format("{:.1f}%", 100 * plan.step.timing.bubble),
         bytes_text(plan.peak_bytes)});
    const bool recomputes = std::ranges::max(layout.recompute) > 0;
    details += fmt::format(
        "{}. {}\n   layers {}{}{}\n", index + 1, reasons[index], list_text(layout.blocks),
        recomputes ? ", recompute " + list_text(layout.recompute) : "", offload_note(plan));
  }
  std::cout << table_text(rows) << '\n' << details;
}

}  // namespace

int plan_command(const PlanOptions& options) {
  const Study study(options.topology);
  const Cluster cluster = describe_cluster(options, study.topology);
  const std::vector<Plan> plans = best_plans(study.topology, study.model, cluster, plans_shown);
  if (plans.empty()) refuse_to_fit(options, study, cluster);
  const std::vector<std::string> reasons = explain_plans(study.model, cluster, plans);
  if (options.output) write_topology(plans.front().topology, cluster.ranks, *options.output);

  if (options.topology.json) {
    Json object = {{"fits", true},
                   {"hardware", cluster.hardware.name},
                   {"memory_bytes", bytes_json(cluster.rank_bytes)}};
    for (size_t index = 0; index < plans.size(); ++index) {
      object["plans"].push_back(plan_json(plans[index], reasons[index]));
    }
    print_json(object);
    return 0;
  }
  std::cout << fmt::format(
      "{} parameters in {} on {} of {}{}; times are estimated for {}\n\n",
      count_text(study.model.parameters()), precision_name(study.model.precision),
      counted(cluster.ranks, "rank"), bytes_text(cluster.rank_bytes),
      plans_for_this_machine(options, study.topology) ? " on this machine" : "",
      cluster.hardware.name);
  print_plans(plans, reasons);
  if (const double overhead = plans.front().overhead_bytes; overhead > 0) {
    std::cout << fmt::format(
        "\nPlan 1 leaves {} more for CUDA's context, NCCL's buffers and fragmentation.\n",
        bytes_text(overhead));
  }
  std::cout << (options.output ? fmt::format("\nWrote plan 1 to {}\n", options.output->string())
                               : "\nAdd -o FILE to write plan 1 as a topology.\n");
  return 0;
}

}  // namespace actorpp::cli
