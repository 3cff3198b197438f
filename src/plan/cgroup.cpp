#include "plan/cgroup.hpp"

#include <cmath>
#include <fstream>
#include <string>

namespace actorpp {
namespace {

namespace fs = std::filesystem;

/// A positive number, or else NaN: the file may be missing, or say "max" or -1.
double next_number(std::istream&& file) {
  double number = 0;
  return file >> number && number > 0 ? number : std::nan("");
}

void tighten(CgroupLimits& limits, const fs::path& group) {
  const auto read = [&](const char* name) { return next_number(std::ifstream(group / name)); };
  double quota = 0;
  double period = 0;
  if (std::ifstream(group / "cpu.max") >> quota >> period) {
    limits.cores = std::fmin(limits.cores, quota / period);
  }
  limits.cores = std::fmin(limits.cores, read("cpu.cfs_quota_us") / read("cpu.cfs_period_us"));
  for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
    limits.memory_bytes = std::fmin(limits.memory_bytes, read(name));
  }
}

}  // namespace

CgroupLimits cgroup_limits(const fs::path& root) {
  CgroupLimits limits;
  std::ifstream memberships(root / "proc/self/cgroup");
  // Each line is "ID:CONTROLLERS:PATH". Version 2 names no controllers.
  for (std::string id, controllers, path; std::getline(memberships, id, ':') &&
                                          std::getline(memberships, controllers, ':') &&
                                          std::getline(memberships, path);) {
    // In a container the top folder may be its own group, whatever the path says.
    fs::path group = root / "sys/fs/cgroup" / controllers;
    tighten(limits, group);
    for (const fs::path& name : fs::path(path).relative_path()) tighten(limits, group /= name);
  }
  return limits;
}

}  // namespace actorpp
