#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "actorpp/error.hpp"
#include "actorpp/schedule.hpp"
#include "dsl/nearest.hpp"
#include "schedule/fixed.hpp"
#include "schedule/search.hpp"
#include "schedule/verify.hpp"

namespace actorpp {
namespace {

constexpr std::string_view searched_name = "auto";

struct AddedSchedules {
  std::mutex mutex;
  std::map<std::string, ScheduleGenerator> generators;
};

AddedSchedules& added_schedules() {
  static AddedSchedules added;
  return added;
}

const FixedSchedule* find_fixed(const std::string& name) {
  const auto found = std::ranges::find(fixed_schedules(), lower_case(name), &FixedSchedule::name);
  return found == fixed_schedules().end() ? nullptr : &*found;
}

ScheduleGenerator find_added(const std::string& name) {
  {
    AddedSchedules& added = added_schedules();
    const std::scoped_lock lock(added.mutex);
    const auto found = added.generators.find(lower_case(name));
    if (found != added.generators.end()) return found->second;
  }
  throw InputError(fmt::format("no schedule is called {:?}; choose {}, or a .csv file", name,
                               fmt::join(schedule_names(), ", ")));
}

std::string origin_of(const std::string& name) {
  return is_schedule_file(name) ? name : "schedule " + name;
}

// The pieces a stage that `name` will have, as far as is known before it is made.
int checked_virtual_stages(const std::string& name, const ScheduleRequest& request) {
  const FixedSchedule* fixed = find_fixed(name);
  const int virtual_stages =
      request.virtual_stages.value_or(fixed != nullptr ? fixed->default_virtual_stages : 1);
  if (virtual_stages < 1) {
    throw InputError(fmt::format("{}: virtual_stages is {}; it must be at least 1", origin_of(name),
                                 virtual_stages));
  }
  if (fixed != nullptr && !fixed->takes(virtual_stages)) {
    throw InputError(fmt::format(
        "{} needs virtual_stages = {}, not {}; gpipe, interleaved and auto take any number",
        origin_of(name), fixed->default_virtual_stages, virtual_stages));
  }
  check_schedule_size(origin_of(name), request.stages, int64_t{request.stages} * virtual_stages,
                      request.chunks);
  return virtual_stages;
}

void check_stages_match(const std::string& name, const Schedule& schedule,
                        const ScheduleRequest& request) {
  if (schedule.stages() != request.stages) {
    throw InputError(fmt::format("{} has {} stages, but stages is {}; set stages = {}",
                                 origin_of(name), schedule.stages(), request.stages,
                                 schedule.stages()));
  }
  if (request.virtual_stages && schedule.pieces() != request.stages * *request.virtual_stages) {
    throw InputError(fmt::format(
        "{} has {} pieces on {} stages, but virtual_stages is {}; leave virtual_stages out",
        origin_of(name), schedule.pieces(), schedule.stages(), *request.virtual_stages));
  }
}

Schedule verified_schedule(const std::string& name, const ScheduleRequest& request) {
  const int virtual_stages = checked_virtual_stages(name, request);
  if (is_schedule_file(name)) return read_schedule_csv(name);
  Schedule schedule;
  if (const FixedSchedule* fixed = find_fixed(name)) {
    schedule = fixed->generate(request.stages, request.chunks, virtual_stages);
  } else if (lower_case(name) == searched_name) {
    schedule = search_schedule(request);
  } else {
    schedule = find_added(name)(request);
  }
  schedule.name = lower_case(name);
  verify(schedule);
  return schedule;
}

}  // namespace

bool is_schedule_file(const std::string& name) { return lower_case(name).ends_with(".csv"); }

std::vector<std::string> schedule_names() {
  std::vector<std::string> names;
  for (const FixedSchedule& fixed : fixed_schedules()) names.emplace_back(fixed.name);
  names.emplace_back(searched_name);
  AddedSchedules& added = added_schedules();
  const std::scoped_lock lock(added.mutex);
  for (const auto& entry : added.generators) names.push_back(entry.first);
  return names;
}

void add_schedule(const std::string& name, ScheduleGenerator generator) {
  if (name.empty() || is_schedule_file(name) || find_fixed(name) != nullptr ||
      lower_case(name) == searched_name) {
    throw InputError(fmt::format(
        "cannot add a schedule called {:?}; choose a name that is not built in, nor a .csv file's",
        name));
  }
  if (!generator) throw InputError(fmt::format("schedule {} needs a generator", name));
  AddedSchedules& added = added_schedules();
  const std::scoped_lock lock(added.mutex);
  added.generators[lower_case(name)] = std::move(generator);
}

Schedule make_schedule(const std::string& name, const ScheduleRequest& request) {
  Schedule schedule = verified_schedule(name, request);
  check_stages_match(name, schedule, request);
  if (schedule.chunks != request.chunks) {
    throw InputError(fmt::format("{} has {} microbatches, but chunks is {}; set chunks = {}",
                                 origin_of(name), schedule.chunks, request.chunks,
                                 schedule.chunks));
  }
  return schedule;
}

std::vector<std::vector<int>> piece_placements(const std::string& name, int stages,
                                               std::optional<int> virtual_stages) {
  ScheduleRequest request{.stages = stages, .virtual_stages = virtual_stages};
  const int pieces_a_stage = checked_virtual_stages(name, request);
  if (const FixedSchedule* fixed = find_fixed(name)) {
    return {fixed->placement(stages, pieces_a_stage)};
  }
  if (lower_case(name) == searched_name) return searched_placements(stages, virtual_stages);
  // An added schedule is likeliest to take as many chunks as stages.
  if (!is_schedule_file(name)) request.chunks = stages;
  const Schedule schedule = verified_schedule(name, request);
  check_stages_match(name, schedule, request);
  return {schedule.stage_of_piece};
}

}  // namespace actorpp
