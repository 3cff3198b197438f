#include "runtime/gpus.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <set>
#include <tuple>

#include "device/capability.hpp"
#include "device/cuda_module.hpp"
#include "device/failure.hpp"
#include "plan/devices.hpp"
#include "protocol/bytes.hpp"

namespace actorpp {
namespace {

using protocol::read_bytes;
using protocol::write_bytes;

std::vector<GpuSeat> gather_seats(Transport& transport, int gpus) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  std::string mine;
  write_bytes(mine, gpus);
  std::vector<GpuSeat> seats;
  for (std::string_view text : transport.all_gather(mine + host.data())) {
    const auto count = read_bytes<int>(text);
    seats.push_back({std::string(text), count});
  }
  return seats;
}

struct WorkerGpu {
  std::string identity;
  std::string nccl_host;  // NCCL takes ranks with different NCCL_HOSTIDs for different machines
  int64_t memory_bytes = 0;
};

auto fields(WorkerGpu& gpu) { return std::tie(gpu.identity, gpu.nccl_host, gpu.memory_bytes); }

const Device& open_gpu(const Topology& topology, const std::string& name) {
  try {
    return device_of(at::Device(name));
  } catch (const std::exception& error) {
    topology.refuse("pipeline.device", fmt::format("cannot open {}; \"cpu\" does without it. {}",
                                                   name, text_of(error)));
  }
}

void check_precision(const Topology& topology, const std::string& name) {
  constexpr int least_for_fp8 = 89;
  const at::Device device(name);
  if (topology.train.precision != Topology::Precision::Fp8 || !device.is_cuda()) return;
  const int capability = compute_capability(device.index()).value_or(least_for_fp8);
  if (capability >= least_for_fp8) return;
  topology.refuse("train.precision",
                  fmt::format(R"("fp8" needs compute capability 8.9, and {} has {}.{}; use "bf16")",
                              name, capability / 10, capability % 10));
}

std::vector<WorkerGpu> gather_gpus(const Session& session, const Topology& topology,
                                   const Layout& layout) {
  std::string mine;
  session.together([&] {
    const char* nccl_host = std::getenv("NCCL_HOSTID");
    for (int worker = 0; worker < layout.workers(); ++worker) {
      if (layout.rank_of(worker) != session.transport().rank()) continue;
      const Device& gpu = open_gpu(topology, layout.devices[worker]);
      check_precision(topology, layout.devices[worker]);
      write_bytes(mine, WorkerGpu{gpu.identity(), nccl_host != nullptr ? nccl_host : "",
                                  gpu.memory_bytes()});
    }
  });
  std::vector<WorkerGpu> gpus;
  for (std::string_view text : session.transport().all_gather(mine)) {
    while (!text.empty()) gpus.push_back(read_bytes<WorkerGpu>(text));
  }
  return gpus;
}

void connect(Session& session, const Topology& topology, const Placement& placement,
             const std::vector<WorkerGpu>& gpus) {
  const Layout& layout = placement.layout();
  const auto endpoint = [&](int worker) {
    return Endpoint{layout.rank_of(worker), at::Device(layout.devices[worker])};
  };
  DeviceSetup setup{.nccl = &cuda_module().nccl()};
  std::set<std::array<int, 4>> seen;
  for (const auto& [from, to] : step_traffic(placement)) {
    const Link link{endpoint(from), endpoint(to)};
    const bool fresh = seen.insert({link.from.rank, link.from.device.index(), link.to.rank,
                                    link.to.device.index()})
                           .second;
    // NCCL refuses two ranks on one GPU.
    const bool shared =
        gpus[from].identity == gpus[to].identity && gpus[from].nccl_host == gpus[to].nccl_host;
    if (fresh && !shared && topology.parallel.transport != Topology::Transport::Mpi) {
      setup.links.push_back(link);
    }
  }
  session.together([&] {
    // Without it, a GPU need not start different communicators' kernels in the order of the calls.
    if (setup.links.empty() || std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT") != nullptr) return;
    topology.refuse(
        "parallel.transport",
        "NCCL needs NCCL_LAUNCH_ORDER_IMPLICIT=1 in the environment; set it, or use \"mpi\"");
  });
  session.notify()(fmt::format("links between ranks: {} over NCCL, {} through host memory",
                               setup.links.size(), seen.size() - setup.links.size()));
  session.carry_device_tensors(std::move(setup));
}

}  // namespace

std::vector<GpuSeat> find_gpus(const Session& session, Topology& topology) {
  Topology::Pipeline& pipeline = topology.pipeline;
  const bool asked = asks_for_accelerators(topology);
  const bool open = pipeline.device == "auto" && pipeline.devices.empty();
  GpuCount found;
  session.together([&] {
    if (asked || open) found = count_gpus();
    if (!asked || found.count > 0) return;
    topology.refuse(pipeline.devices.empty() ? "pipeline.device" : "pipeline.device_map",
                    fmt::format("asks for CUDA, but {}; use \"cpu\"", found.why_none));
  });
  std::vector<GpuSeat> seats = gather_seats(session.transport(), found.count);
  const auto without = std::ranges::count(seats, 0, &GpuSeat::gpus);
  session.together([&] {
    if (without > 0 && without < std::ssize(seats)) {
      topology.refuse("pipeline.device",
                      fmt::format("only {} of {} ranks see a GPU; give all one, or use \"cpu\"",
                                  std::ssize(seats) - without, seats.size()));
    }
    if (without > 0 && topology.parallel.transport == Topology::Transport::Nccl) {
      topology.refuse("parallel.transport",
                      "NCCL joins GPUs, and this run is on the CPU; use \"auto\" or \"mpi\"");
    }
  });
  if (without > 0) {
    if (found.unusable) session.notify()("using the CPU, as " + found.why_none);
    return {};
  }
  if (open) pipeline.device = "cuda";
  return seats;
}

int64_t open_gpus(Session& session, const Topology& topology, const Placement& placement) {
  const Layout& layout = placement.layout();
  const std::vector<WorkerGpu> gpus = gather_gpus(session, topology, layout);
  if (layout.ranks > 1) connect(session, topology, placement, gpus);

  int64_t bytes = 0;
  for (int worker = 0; worker < layout.workers(); ++worker) {
    if (layout.rank_of(worker) != session.transport().rank()) continue;
    bytes += gpus[worker].memory_bytes /
             std::ranges::count(gpus, gpus[worker].identity, &WorkerGpu::identity);
  }
  return bytes;
}

}  // namespace actorpp
