#include "cli/hosts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <utility>

#include "actorpp/error.hpp"

namespace actorpp::cli {
namespace {

// Of MPICH and of Open MPI.
constexpr std::array list_flags = {"-hosts", "--hosts", "-host", "--host", "-H"};
constexpr std::array file_flags = {"-f", "-hostfile", "--hostfile", "-machinefile",
                                   "--machinefile"};

/// A line for each host.
std::string host_lines(const std::string& value, bool is_file) {
  std::string lines = value;
  std::ranges::replace(lines, ',', '\n');
  if (!is_file) return lines;
  std::ostringstream text;
  if (!(text << std::ifstream(value).rdbuf())) {
    throw InputError(fmt::format("{}: cannot read any hosts from it", value));
  }
  return text.str();
}

}  // namespace

HostProbe::HostProbe(std::vector<std::string> mpirun_arguments, int most_ranks, int least_ranks,
                     double timeout_seconds)
    : arguments_(std::move(mpirun_arguments)),
      ranks_(most_ranks),
      least_ranks_(least_ranks),
      timeout_(timeout_seconds) {
  take_hosts();
  knows_hosts_ = hosts_.empty();
  if (knows_hosts_) start({}, ranks_);
  for (const Host& host : hosts_) start({host}, 1);
}

void HostProbe::take_hosts() {
  const auto names_hosts = [](const std::string& word) {
    return std::ranges::count(list_flags, word) + std::ranges::count(file_flags, word) > 0;
  };
  const auto flag = std::ranges::find_if(arguments_, names_hosts);
  if (std::distance(flag, arguments_.end()) < 2) return;
  std::istringstream lines(host_lines(flag[1], std::ranges::count(file_flags, *flag) > 0));
  arguments_.erase(flag, flag + 2);
  int entries = 0;
  for (std::string line; std::getline(lines, line);) {
    // "name", "name:4" or "name slots=4"
    std::istringstream words(line.substr(0, line.find('#')));
    std::string name;
    std::string more;
    if (!(words >> name)) continue;
    words >> more;
    const size_t colon = name.find(':');
    const std::string slots = colon != std::string::npos   ? name.substr(colon + 1)
                              : more.starts_with("slots=") ? more.substr(more.find('=') + 1)
                                                           : "";
    hosts_.push_back(
        {name.substr(0, colon), static_cast<int>(std::strtol(slots.c_str(), nullptr, 10))});
    ++entries;
  }
  for (Host& host : hosts_) {
    if (host.slots <= 0) host.slots = (ranks_ + entries - 1) / entries;
  }
}

std::vector<std::string> HostProbe::arguments_for(const std::vector<Host>& hosts) const {
  std::vector<std::string> arguments = arguments_;
  std::string list;
  for (const auto& [name, slots] : hosts)
    list += fmt::format("{}{}:{}", list.empty() ? "" : ",", name, slots);
  if (!hosts.empty()) arguments.insert(arguments.end(), {"-host", list});
  return arguments;
}

void HostProbe::start(const std::vector<Host>& hosts, int ranks) {
  std::vector<std::string> command = arguments_for(hosts);
  command.insert(command.begin(), "mpirun");
  command.insert(command.end(), {"-n", std::to_string(ranks), "true"});
  jobs_.emplace_back(std::move(command), MpiJob::Kind::Probe);
  started_at_ = std::chrono::steady_clock::now();
}

std::optional<Allocation> HostProbe::result() {
  const bool is_late = std::chrono::steady_clock::now() - started_at_ > timeout_;
  const auto has_ended = [](MpiJob& job) { return job.exit_status().has_value(); };
  if (!is_late && !std::ranges::all_of(jobs_, has_ended)) return std::nullopt;
  if (std::exchange(knows_hosts_, true)) {
    if (jobs_.front().exit_status() == 0) return Allocation{ranks_, arguments_for(hosts_)};
    --ranks_;
  } else {
    std::vector<Host> listed = std::exchange(hosts_, {});
    int slots = 0;
    for (auto job = jobs_.begin(); const Host& host : listed) {
      if (job++->exit_status() == 0) slots += hosts_.emplace_back(host).slots;
    }
    // mpirun goes round a list that has too few slots, so that is the user's choice.
    if (hosts_.size() < listed.size()) ranks_ = std::min(ranks_, slots);
  }
  if (ranks_ < least_ranks_) return Allocation{};
  jobs_.clear();
  start(hosts_, ranks_);
  return std::nullopt;
}

}  // namespace actorpp::cli
