#include "runtime/node_share.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <tuple>

#include "base/cgroup.hpp"
#include "cost/hardware.hpp"

namespace actorpp {
namespace {

struct Affinity {
  std::string node;
  cpu_set_t cores{};
};

auto fields(Affinity& affinity) { return std::tie(affinity.node, affinity.cores); }

struct Neighbours {
  int on_node = 0;
  int on_cores = 0;
};

std::vector<Neighbours> count_neighbours(const std::vector<Affinity>& ranks) {
  std::map<std::string_view, std::vector<const cpu_set_t*>> by_node;
  for (const Affinity& rank : ranks) by_node[rank.node].push_back(&rank.cores);
  std::vector<Neighbours> counts;
  for (const Affinity& rank : ranks) {
    Neighbours& count = counts.emplace_back();
    for (const cpu_set_t* theirs : by_node.at(rank.node)) {
      cpu_set_t both;
      CPU_AND(&both, theirs, &rank.cores);
      ++count.on_node;
      if (CPU_COUNT(&both) > 0) ++count.on_cores;
    }
  }
  return counts;
}

}  // namespace

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

NodeShare share_node(const Session& session) {
  Affinity mine{host_name()};
  sched_getaffinity(0, sizeof mine.cores, &mine.cores);
  const auto [on_node, on_cores] = session.scatter(count_neighbours(session.gather(mine)));
  const double by_affinity = static_cast<double>(CPU_COUNT(&mine.cores)) / std::max(1, on_cores);
  return {std::min(by_affinity, cgroup_limits().cores / on_node), host_memory_bytes() / on_node};
}

NodeShare least_share(const Session& session, NodeShare share) {
  for (const NodeShare& theirs : session.gather(share)) {
    share = {std::min(share.cores, theirs.cores),
             std::min(share.memory_bytes, theirs.memory_bytes)};
  }
  return session.from_first([&] { return share; });
}

}  // namespace actorpp
