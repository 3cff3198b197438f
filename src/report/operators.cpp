#include "report/operators.hpp"

#include <nlohmann/json.hpp>

#include "store/files.hpp"
#include "store/run_folder.hpp"

namespace actorpp::report {

void OperatorMeter::add(const StepEvent& step) {
  for (const WorkerProfile& worker : step.workers) {
    if (worker.operators.empty()) return;
    if (empty()) first_step_ = step.step;
    last_step_ = step.step;
    ++worker_steps_;
    worker_seconds_ += step.seconds;
    for (const OperatorSeconds& each : worker.operators) {
      OperatorSeconds& total = totals_[each.name];
      total.calls += each.calls;
      total.seconds += each.seconds;
      total.flops += each.flops;
      total.bytes += each.bytes;
    }
  }
}

OperatorTable OperatorMeter::table(const Ceilings& ceilings) const {
  OperatorTable table{first_step_, last_step_, worker_seconds_ / worker_steps_, ceilings};
  double busy = 0;
  for (const auto& [name, total] : totals_) {
    OperatorRow& row = table.rows.emplace_back(
        OperatorRow{.name = name,
                    .calls = static_cast<double>(total.calls) / worker_steps_,
                    .seconds = std::max(0.0, total.seconds) / worker_steps_,
                    .flops = total.flops / worker_steps_,
                    .bytes = total.bytes / worker_steps_});
    busy += row.seconds;
    const auto share_of = [&](double work, double ceiling) {
      return ceiling > 0 && row.seconds > 0 ? work / ceiling / row.seconds : 0;
    };
    const double of_flops =
        share_of(row.flops, name.starts_with("fp8") ? ceilings.fp8_flops : ceilings.flops);
    const double of_memory = share_of(row.bytes, ceilings.bytes);
    row.ceiling_share = std::max(of_flops, of_memory);
    if (row.ceiling_share > 0) row.bound = of_flops >= of_memory ? "flops" : "memory";
  }
  table.rows.push_back({.name = "idle", .seconds = std::max(0.0, table.step_seconds - busy)});
  for (OperatorRow& row : table.rows) row.share = row.seconds / std::max(table.step_seconds, busy);
  std::ranges::stable_sort(table.rows, std::greater(), &OperatorRow::seconds);
  return table;
}

std::string to_json_text(const OperatorTable& table) {
  using nlohmann::ordered_json;
  ordered_json object = {{"profiled_steps", {table.first_step, table.last_step}},
                         {"step_seconds", table.step_seconds},
                         {"ceilings",
                          {{"flops_per_second", table.ceilings.flops},
                           {"fp8_flops_per_second", table.ceilings.fp8_flops},
                           {"bytes_per_second", table.ceilings.bytes}}}};
  for (const OperatorRow& row : table.rows) {
    const bool bounded = !row.bound.empty();
    object["operators"].push_back(
        {{"name", row.name},
         {"calls", row.calls},
         {"seconds", row.seconds},
         {"share", row.share},
         {"flops", row.flops},
         {"bytes", row.bytes},
         {"bound", bounded ? ordered_json(row.bound) : ordered_json()},
         {"ceiling_share", bounded ? ordered_json(row.ceiling_share) : ordered_json()}});
  }
  return object.dump(1, ' ', false, ordered_json::error_handler_t::replace) + "\n";
}

std::optional<OperatorTable> read_operators(const std::filesystem::path& file) {
  if (!std::filesystem::exists(file)) return std::nullopt;
  try {
    const auto object = nlohmann::json::parse(read_file(file));
    const auto& steps = object.at("profiled_steps");
    const auto& ceilings = object.at("ceilings");
    OperatorTable table;
    steps.at(0).get_to(table.first_step);
    steps.at(1).get_to(table.last_step);
    object.at("step_seconds").get_to(table.step_seconds);
    ceilings.at("flops_per_second").get_to(table.ceilings.flops);
    ceilings.at("fp8_flops_per_second").get_to(table.ceilings.fp8_flops);
    ceilings.at("bytes_per_second").get_to(table.ceilings.bytes);
    for (const auto& entry : object.at("operators")) {
      OperatorRow& row = table.rows.emplace_back();
      entry.at("name").get_to(row.name);
      entry.at("calls").get_to(row.calls);
      entry.at("seconds").get_to(row.seconds);
      entry.at("share").get_to(row.share);
      if (entry.at("bound").is_null()) continue;
      entry.at("bound").get_to(row.bound);
      entry.at("ceiling_share").get_to(row.ceiling_share);
    }
    return table;
  } catch (const nlohmann::json::exception&) {
    refuse_path(file, "this is no profile of operators; delete it");
  }
}

}  // namespace actorpp::report
