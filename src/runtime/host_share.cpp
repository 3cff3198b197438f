#include "runtime/host_share.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "plan/cgroup.hpp"
#include "plan/hardware.hpp"
#include "protocol/bytes.hpp"

namespace actorpp {

HostShare share_host(Transport& transport) {
  struct Seat {
    std::array<char, 256> host;
    cpu_set_t cores;
  };
  Seat mine{};
  gethostname(mine.host.data(), mine.host.size() - 1);
  sched_getaffinity(0, sizeof mine.cores, &mine.cores);
  std::string bytes;
  protocol::write_bytes(bytes, mine);

  int on_host = 0;
  int on_cores = 0;
  for (std::string_view text : transport.all_gather(bytes)) {
    auto seat = protocol::read_bytes<Seat>(text);
    if (seat.host != mine.host) continue;
    ++on_host;
    CPU_AND(&seat.cores, &seat.cores, &mine.cores);
    if (CPU_COUNT(&seat.cores) > 0) ++on_cores;
  }
  const double by_affinity = static_cast<double>(CPU_COUNT(&mine.cores)) / std::max(1, on_cores);
  return {std::min(by_affinity, cgroup_limits().cores / on_host), host_memory_bytes() / on_host};
}

}  // namespace actorpp
