#include "cost/hardware.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>

#include "actorpp/error.hpp"
#include "actorpp/topology.hpp"
#include "base/cgroup.hpp"
#include "dsl/flat_file.hpp"
#include "dsl/nearest.hpp"

namespace actorpp {
namespace {

struct PeakTflops {
  double fp32 = 0;
  double bf16 = 0;
  double fp8 = 0;
};

/// In GB/s, and for links in each direction.
struct PeakRates {
  double memory = 0;
  double network = 0;
  double nvlink = 0;
  double pcie = 0;
  double host_memory = 0;
};

/// An SXM card in a DGX node of eight.
struct GpuSheet {
  int capability = 0;
  int64_t gigabytes = 0;
  PeakTflops peak;
  PeakRates rates;
  int64_t host_terabytes = 0;
};

/// In the order of gpu_names.
constexpr std::array<GpuSheet, gpu_names.size()> gpu_sheets = {{
    {80, 80, {19.5, 312, 0}, {2039, 25, 300, 32, 410}, 1},
    {90, 80, {67, 989, 1979}, {3350, 50, 450, 64, 614}, 2},
    {90, 141, {67, 989, 1979}, {4800, 50, 450, 64, 614}, 2},
    {100, 180, {75, 2250, 4500}, {7700, 50, 900, 64, 717}, 2},
}};

/// Training sustains only a fraction of a GPU's peak FLOP/s and bandwidths.
Hardware known_gpu(size_t index) {
  const auto& [capability, gigabytes, peak, rates, host_terabytes] = gpu_sheets.at(index);
  constexpr double sustained = 0.8;
  constexpr double sustained_by_tensor_cores = 0.6;
  return {.name = std::string(gpu_names.at(index)),
          .flops_per_second = sustained * peak.fp32 * 1e12,
          .bf16_flops_per_second = sustained_by_tensor_cores * peak.bf16 * 1e12,
          .fp8_flops_per_second = sustained_by_tensor_cores * peak.fp8 * 1e12,
          .peak_flops_per_second = peak.fp32 * 1e12,
          .peak_bf16_flops_per_second = peak.bf16 * 1e12,
          .memory_bytes_per_second = sustained * rates.memory * 1e9,
          .link_bytes_per_second = sustained * rates.network * 1e9,
          .link_latency_seconds = 20e-6,
          .local_link_bytes_per_second = sustained * rates.nvlink * 1e9,
          .local_link_latency_seconds = 20e-6,
          .offload_bytes_per_second = sustained * rates.pcie * 1e9,
          .host_memory_bytes_per_second = sustained * rates.host_memory * 1e9,
          .layer_overhead_seconds = 100e-6,
          .devices_per_node = 8,
          .memory_bytes = gigabytes * 1'000'000'000,
          .host_memory_bytes = host_terabytes * 1'000'000'000'000,
          .accelerator = true};
}

struct NumberKey {
  std::string_view name;
  double Hardware::* field;
  double unit;
};

constexpr std::array<NumberKey, 13> number_keys = {{
    {"tflops", &Hardware::flops_per_second, 1e12},
    {"bf16_tflops", &Hardware::bf16_flops_per_second, 1e12},
    {"fp8_tflops", &Hardware::fp8_flops_per_second, 1e12},
    {"peak_tflops", &Hardware::peak_flops_per_second, 1e12},
    {"peak_bf16_tflops", &Hardware::peak_bf16_flops_per_second, 1e12},
    {"memory_gb_per_second", &Hardware::memory_bytes_per_second, 1e9},
    {"link_gb_per_second", &Hardware::link_bytes_per_second, 1e9},
    {"link_latency_us", &Hardware::link_latency_seconds, 1e-6},
    {"local_link_gb_per_second", &Hardware::local_link_bytes_per_second, 1e9},
    {"local_link_latency_us", &Hardware::local_link_latency_seconds, 1e-6},
    {"offload_gb_per_second", &Hardware::offload_bytes_per_second, 1e9},
    {"host_memory_gb_per_second", &Hardware::host_memory_bytes_per_second, 1e9},
    {"layer_overhead_us", &Hardware::layer_overhead_seconds, 1e-6},
}};

void read_key(const dsl::FlatKey& given, Hardware& hardware) {
  const std::string_view key = given.name;
  const auto refuse = [&](const std::string& problem) {
    throw InputError(fmt::format("{}: {}: {}", given.origin, key, problem));
  };
  if (const auto* known = std::ranges::find(number_keys, key, &NumberKey::name);
      known != number_keys.end()) {
    const bool is_delay = key.ends_with("_us");
    const double number = given.number.value_or(-1);
    if (!std::isfinite(number) || number < (is_delay ? 0 : 1e-9) || number > 1e12) {
      refuse(is_delay ? "expected a number, 0 or more" : "expected a number above 0");
    }
    hardware.*known->field = number * known->unit;
  } else if (key == "memory" || key == "host_memory") {
    auto& bytes = key == "memory" ? hardware.memory_bytes : hardware.host_memory_bytes;
    bytes = parse_bytes(given.text.value_or(""));
    if (!bytes) refuse("expected a size with its unit, such as \"40GB\"");
  } else if (key == "gpus_per_host") {
    const double count = given.number.value_or(0);
    if (count < 1 || count > 65536 || count != std::floor(count))
      refuse("expected a whole number from 1 to 65536");
    hardware.devices_per_node = static_cast<int>(count);
  } else if (key == "accelerator") {
    if (!given.flag) refuse("expected true or false");
    hardware.accelerator = *given.flag;
  } else {
    std::string names;
    for (const NumberKey& number : number_keys) names += fmt::format("{}, ", number.name);
    refuse(fmt::format(
        "unknown key; the keys are {}memory, host_memory, gpus_per_host and accelerator", names));
  }
}

}  // namespace

Hardware load_hardware(const std::string& name) {
  const auto* const known = std::ranges::find(gpu_names, lower_case(name));
  if (known != gpu_names.end()) return known_gpu(known - gpu_names.begin());
  if (std::error_code ignored; !std::filesystem::is_regular_file(name, ignored)) {
    throw InputError(fmt::format("there is no file {}; name one, or one of {}", name,
                                 fmt::join(gpu_names, ", ")));
  }
  const std::vector<dsl::FlatKey> keys = dsl::read_flat_file(name);
  const auto given = [&](const char* key) {
    return std::ranges::find(keys, key, &dsl::FlatKey::name) != keys.end();
  };
  Hardware hardware = known_gpu(0);
  hardware.name = name;
  hardware.memory_bytes.reset();
  hardware.host_memory_bytes.reset();
  for (const dsl::FlatKey& key : keys) read_key(key, hardware);
  if (!given("tflops")) {
    throw InputError(name + ": tflops is missing; give the fp32 rate that one device sustains");
  }
  const auto fall_back = [&](const char* key, double value) {
    if (given(key)) return;
    hardware.*std::ranges::find(number_keys, key, &NumberKey::name)->field = value;
  };
  fall_back("peak_tflops", 0);
  fall_back("peak_bf16_tflops", 0);
  fall_back("bf16_tflops", hardware.flops_per_second);
  fall_back("fp8_tflops", hardware.bf16_flops_per_second);
  fall_back("local_link_gb_per_second", hardware.link_bytes_per_second);
  fall_back("local_link_latency_us", hardware.link_latency_seconds);
  return hardware;
}

std::string gpu_named_like(int capability, int64_t memory_bytes) {
  std::string name;
  for (size_t index = 0; index < gpu_sheets.size(); ++index) {
    const bool matches = gpu_sheets.at(index).capability == capability;
    if (matches && known_gpu(index).memory_bytes <= memory_bytes) name = gpu_names.at(index);
  }
  return name;
}

int64_t host_memory_bytes() {
  const auto physical = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  return static_cast<int64_t>(std::min(physical, cgroup_limits().memory_bytes));
}

int node_cores() {
  cpu_set_t cores;
  const int allowed = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
  return static_cast<int>(std::clamp<double>(cgroup_limits().cores, 1, allowed));
}

}  // namespace actorpp
