#include "runtime/gpus.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <ranges>
#include <set>
#include <tuple>

#include "actorpp/error.hpp"
#include "base/bytes.hpp"
#include "device/cuda_module.hpp"
#include "device/failure.hpp"
#include "ops/activation_type.hpp"
#include "ops/cuda/kernel_table.hpp"
#include "plan/resolve/devices.hpp"
#include "runtime/node_share.hpp"
#include "spec/precision.hpp"

namespace actorpp {
namespace {

struct WorkerGpu {
  std::string identity;
  std::string nccl_host;  // NCCL takes ranks with different NCCL_HOSTIDs for different machines
  int64_t memory_bytes = 0;
  std::vector<std::string> kernel_notices;
};

auto fields(WorkerGpu& gpu) {
  return std::tie(gpu.identity, gpu.nccl_host, gpu.memory_bytes, gpu.kernel_notices);
}

const Device& open_gpu(const Topology& topology, const std::string& name) {
  try {
    return device_of(at::Device(name));
  } catch (const std::exception& error) {
    topology.refuse("pipeline.device", fmt::format("cannot open {}; \"cpu\" does without it. {}",
                                                   name, text_of(error)));
  }
}

void check_precision(const Topology& topology, const std::string& name, int capability) {
  using enum Topology::Precision;
  // The first compute capability whose tensor cores take each.
  constexpr std::array firsts = {std::pair(Fp8, 89), std::pair(Bf16, 80), std::pair(Fp16, 70),
                                 std::pair(Fp32, 0)};
  const Topology::Precision precision = topology.train.precision;
  const int least = std::ranges::find(firsts, precision, [](auto x) { return x.first; })->second;
  if (capability >= least) return;
  const auto* best = std::ranges::find_if(firsts, [&](auto x) { return x.second <= capability; });
  topology.refuse("train.precision",
                  fmt::format(R"("{}" needs compute capability {}.{}, and {} has {}.{}; use "{}")",
                              precision_name(precision), least / 10, least % 10, name,
                              capability / 10, capability % 10, precision_name(best->first)));
}

void check_fp8_recipe(const Topology& topology, const std::string& name, int capability) {
  if (topology.train.precision != Topology::Precision::Fp8 ||
      topology.fp8.recipe != Topology::Fp8::Recipe::Blockwise ||
      cuda_module().launcher().has_block_scales(capability)) {
    return;
  }
  const std::string lack = capability / 10 == 9
                               ? "cuBLAS 12.9, and this LibTorch's is older"
                               : fmt::format("compute capability 9.0 exactly, and {} has {}.{}",
                                             name, capability / 10, capability % 10);
  topology.refuse("fp8.recipe", fmt::format(R"("blockwise" needs {}; use "current")", lack));
}

/// Before NCCL starts, since a kernel that is loaded while NCCL's spin may wait for them for ever.
std::vector<std::string> check_kernels_now(const Topology& topology, const std::string& gpu) {
  std::vector<std::string> notices =
      ops::cuda::checked_kernels(at::Device(gpu), at::kFloat).notices;
  const at::ScalarType type = ops::activation_type(topology.train.precision);
  if (type == at::kFloat) return notices;
  std::ranges::copy(ops::cuda::checked_kernels(at::Device(gpu), type).notices,
                    std::back_inserter(notices));
  return notices;
}

void warn_of_unused_kernels(const Session& session, const std::vector<WorkerGpu>& gpus) {
  std::set<std::string> said;
  for (const WorkerGpu& gpu : gpus) {
    for (const std::string& notice : gpu.kernel_notices) {
      if (said.insert(notice).second) session.notify()(notice);
    }
  }
}

/// The programs rely on non-blocking communicators, whose kernels start in the order of the calls.
void check_nccl(const Topology& topology, Nccl& nccl) {
  constexpr int least_version = 22600;  // the first with NCCL_LAUNCH_ORDER_IMPLICIT
  const auto refuse = [&](const std::string& problem) {
    topology.refuse("parallel.transport", problem + R"(, or use "mpi")");
  };
  if (const int version = nccl.version(); version < least_version) {
    refuse(
        fmt::format("NCCL {}.{}.{} is loaded, which may start transfers out of order and hang; use "
                    "2.26 or later",
                    version / 10000, version / 100 % 100, version % 100));
  }
  const char* order = std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
  if (order == nullptr || order != std::string_view("1")) {
    refuse(
        fmt::format("NCCL_LAUNCH_ORDER_IMPLICIT is {}, so NCCL may start transfers out of order "
                    "and hang; set it to 1",
                    order == nullptr ? "not set" : fmt::format("{:?}", order)));
  }
  const char* blocking = std::getenv("NCCL_COMM_BLOCKING");
  if (blocking != nullptr && blocking != std::string_view("0")) {
    refuse(
        fmt::format("NCCL_COMM_BLOCKING is {:?}, and a blocking communicator that hangs cannot "
                    "be aborted; unset it",
                    blocking));
  }
}

/// By worker, on the first rank.
std::vector<WorkerGpu> gather_gpus(const Session& session, const Topology& topology,
                                   const Layout& layout) {
  std::vector<WorkerGpu> mine;
  session.together([&] {
    const char* nccl_host = std::getenv("NCCL_HOSTID");
    for (int worker = 0; worker < layout.workers(); ++worker) {
      if (layout.rank_of(worker) != session.transport().rank()) continue;
      const Device& gpu = open_gpu(topology, layout.devices[worker]);
      check_precision(topology, layout.devices[worker], gpu.compute_capability());
      check_fp8_recipe(topology, layout.devices[worker], gpu.compute_capability());
      std::vector<std::string> notices = check_kernels_now(topology, layout.devices[worker]);
      mine.push_back({gpu.identity(), nccl_host != nullptr ? nccl_host : "", gpu.memory_bytes(),
                      std::move(notices)});
    }
  });
  std::vector<WorkerGpu> gpus;
  for (const auto& theirs : session.gather(mine))
    gpus.insert(gpus.end(), theirs.begin(), theirs.end());
  return gpus;
}

Backend choose_gpu_backend(const Session& session, const Topology& topology, const Layout& layout,
                           const std::vector<WorkerGpu>& gpus) {
  // A pipeline within one process copies from GPU to GPU, and has no collectives to speak of.
  if (layout.ranks == 1 && layout.pipeline_groups() == 1) return Backend::Messages;
  std::set<std::pair<std::string, std::string>> distinct;
  for (const WorkerGpu& gpu : gpus) distinct.emplace(gpu.identity, gpu.nccl_host);
  // NCCL refuses two ranks on one GPU.
  const bool shared = session.from_first([&] { return distinct.size() < gpus.size(); });
  if (shared || topology.parallel.transport == Topology::Transport::Mpi) {
    if (layout.ranks > 1 || topology.parallel.collectives == Topology::Collectives::Native) {
      session.notify()(fmt::format(
          "NCCL is not used, as {}: sums are ordered, and tensors between ranks go through host "
          "memory",
          shared ? "some workers share a GPU" : R"(parallel.transport is "mpi")"));
    }
    return Backend::Messages;
  }
  const auto check = [&] { check_nccl(topology, cuda_module().nccl()); };
  // One process can copy between its GPUs, so it need not be refused.
  if (layout.ranks == 1 && topology.parallel.collectives != Topology::Collectives::Native) {
    if (const std::string problem = failure_in(check); !problem.empty()) {
      session.notify()(fmt::format("NCCL is not used, so sums are ordered ({})", problem));
      return Backend::Messages;
    }
  }
  session.together(check);
  session.notify()("tensors between GPUs go over NCCL");
  return Backend::Nccl;
}

bool wants_cuda_graphs() {
  const char* given = std::getenv("ACTORPP_CUDA_GRAPHS");
  const std::string_view value = given != nullptr ? given : "1";
  if (value == "0" || value == "1") return value == "1";
  throw InputError(fmt::format("ACTORPP_CUDA_GRAPHS is {:?}; give 0 or 1", value));
}

}  // namespace

std::optional<std::vector<RankGpus>> find_gpus(const Session& session, Topology& topology) {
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
  std::vector<RankGpus> by_rank = session.gather(RankGpus{host_name(), found.count});
  const auto without =
      session.from_first([&] { return std::ranges::count(by_rank, 0, &RankGpus::gpus); });
  session.together([&] {
    if (without > 0 && without < session.ranks()) {
      topology.refuse("pipeline.device",
                      fmt::format("only {} of {} ranks see a GPU; give all one, or use \"cpu\"",
                                  session.ranks() - without, session.ranks()));
    }
    if (without > 0) check_cpu_transport(topology);
  });
  if (without > 0) {
    if (found.unusable) session.notify()("using the CPU, as " + found.why_none);
    return std::nullopt;
  }
  if (open) pipeline.device = "cuda";
  return by_rank;
}

void assign_gpus(const Session& session, const Topology& topology,
                 const std::vector<RankGpus>& ranks, Layout& layout) {
  std::vector<std::vector<std::string>> by_rank;
  session.together([&] {
    if (!session.first()) return;
    layout.devices = place_on_gpus(topology, layout, ranks);
    by_rank.resize(layout.ranks);
    for (int worker = 0; worker < layout.workers(); ++worker) {
      by_rank[layout.rank_of(worker)].push_back(layout.devices[worker]);
    }
  });
  const std::vector<std::string> own = session.scatter(by_rank);
  if (session.first()) return;
  const auto device_at = [own, rank = session.rank()](int64_t worker) {
    return worker / std::ssize(own) == rank ? own[worker % std::ssize(own)] : "cuda";
  };
  layout.devices = ComputedList<std::string>(layout.workers(), device_at);
}

OpenGpus open_gpus(Session& session, const Topology& topology, const Placement& placement) {
  const Layout& layout = placement.layout();
  bool cuda_graphs = false;
  session.together([&] { cuda_graphs = wants_cuda_graphs(); });
  const std::vector<WorkerGpu> gpus = gather_gpus(session, topology, layout);
  warn_of_unused_kernels(session, gpus);
  const Backend backend = choose_gpu_backend(session, topology, layout, gpus);
  if (layout.ranks > 1) session.stage_gpu_tensors();

  OpenGpus open{.backend = backend, .cuda_graphs = cuda_graphs};
  std::map<std::string, int> users;                       // by GPU
  std::map<std::pair<int, std::string>, int64_t> shares;  // by rank and GPU
  for (const WorkerGpu& gpu : gpus) ++users[gpu.identity];
  for (int worker = 0; const WorkerGpu& gpu : gpus) {
    shares[{layout.rank_of(worker++), gpu.identity}] += gpu.memory_bytes / users[gpu.identity];
    open.identities.push_back(gpu.identity);
  }
  std::vector<int64_t> least(session.first() ? layout.ranks : 0, INT64_MAX);
  for (const auto& [key, bytes] : shares) least[key.first] = std::min(least[key.first], bytes);
  open.memory_bytes = session.scatter(least);
  open.smallest_bytes = session.from_first(
      [&] { return std::ranges::min_element(gpus, {}, &WorkerGpu::memory_bytes)->memory_bytes; });
  return open;
}

}  // namespace actorpp
