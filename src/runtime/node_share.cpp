#include "runtime/node_share.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/bytes.hpp"
#include "base/cgroup.hpp"
#include "cost/hardware.hpp"

namespace actorpp {

NodeShare share_node(Transport& transport) {
  struct Affinity {
    std::array<char, 256> node;
    cpu_set_t cores;
  };
  Affinity mine{};
  gethostname(mine.node.data(), mine.node.size() - 1);
  sched_getaffinity(0, sizeof mine.cores, &mine.cores);
  std::string bytes;
  write_bytes(bytes, mine);

  int on_node = 0;
  int on_cores = 0;
  for (std::string_view text : transport.all_gather(bytes)) {
    auto theirs = read_bytes<Affinity>(text);
    if (theirs.node != mine.node) continue;
    ++on_node;
    CPU_AND(&theirs.cores, &theirs.cores, &mine.cores);
    if (CPU_COUNT(&theirs.cores) > 0) ++on_cores;
  }
  const double by_affinity = static_cast<double>(CPU_COUNT(&mine.cores)) / std::max(1, on_cores);
  return {std::min(by_affinity, cgroup_limits().cores / on_node), host_memory_bytes() / on_node};
}

NodeShare least_share(Transport& transport, NodeShare share) {
  std::string bytes;
  write_bytes(bytes, share);
  for (std::string_view text : transport.all_gather(bytes)) {
    const auto theirs = read_bytes<NodeShare>(text);
    share = {std::min(share.cores, theirs.cores),
             std::min(share.memory_bytes, theirs.memory_bytes)};
  }
  return share;
}

}  // namespace actorpp
