#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "dsl/size.hpp"

namespace actorpp {

/// One worker's device, at the rates that training sustains. The defaults are one CPU core.
struct Hardware {
  std::string name = "a nominal CPU core";
  double flops_per_second = 60e9;  // in fp32
  double bf16_flops_per_second = 50e9;
  double fp8_flops_per_second = 15e9;  // 0 if it has no fp8
  double peak_flops_per_second = 0;    // the maker's dense figures, for MFU; 0 if unknown
  double peak_bf16_flops_per_second = 0;
  double memory_bytes_per_second = 10e9;
  double link_bytes_per_second = 3e9;  // to another node, in each direction
  double link_latency_seconds = 100e-6;
  double local_link_bytes_per_second = 3e9;  // to a device of the same node
  double local_link_latency_seconds = 100e-6;
  double offload_bytes_per_second = 5e9;       // to the host's memory
  double host_memory_bytes_per_second = 10e9;  // which the node's devices share
  double layer_overhead_seconds = 30e-6;       // for each of F, B and W
  int devices_per_node = 1 << 16;
  std::optional<int64_t> memory_bytes;
  std::optional<int64_t> host_memory_bytes;
  bool accelerator = false;  // its memory is not the host's, and transfers cost it no compute
};

/// One of gpu_names, or a TOML file. Throws InputError.
Hardware load_hardware(const std::string& name);

/// The name of the largest known GPU of this compute capability, as 90 for 9.0, that has no more
/// than this memory; empty if there is none.
std::string gpu_named_like(int capability, int64_t memory_bytes);

/// This machine's physical memory, or the cgroup's limit if that is less.
int64_t host_memory_bytes();
/// The cores that this process may use, by its affinity and its cgroup's quota.
int node_cores();

}  // namespace actorpp
