#include "runtime/gemm_choice.hpp"

#include <fmt/format.h>
#include <torch/headeronly/version.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <string_view>

#include "actorpp/error.hpp"
#include "data/cache.hpp"
#include "ops/activation_type.hpp"
#include "ops/cpu/tuned.hpp"

namespace actorpp {
namespace {

using ops::cpu::GemmKind;
using ops::cpu::GemmProvider;

constexpr std::array<std::string_view, 2> gemm_names = {"own", "libtorch"};

std::optional<GemmProvider> gemm_named(std::string_view name) {
  const auto* found = std::ranges::find(gemm_names, name);
  if (found == gemm_names.end()) return std::nullopt;
  return static_cast<GemmProvider>(found - gemm_names.begin());
}

std::optional<GemmProvider> forced_gemm() {
  const char* given = std::getenv("ACTORPP_CPU_GEMM");
  const std::string_view name = given != nullptr ? given : "";
  if (name.empty() || name == "auto") return std::nullopt;
  if (const auto gemm = gemm_named(name)) return gemm;
  throw InputError(
      fmt::format(R"(ACTORPP_CPU_GEMM is {:?}; use "auto", "own" or "libtorch")", name));
}

/// Machines of several kinds may share a cache. A virtual machine's CPU may lack features of its
/// model, and a kernel update may list more, so only those that the products use count.
std::string cpu_description() {
  std::string description = fmt::format("{} lanes", ops::cpu::kernels().lanes);
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line) && !line.empty();) {
    for (const char* field : {"vendor_id", "cpu family", "model", "CPU implementer", "CPU part"}) {
      if (line.starts_with(field)) description += line;
    }
    for (const char* feature : {" avx512_bf16", " amx_bf16", " bf16"}) {
      if (line.find(feature) != std::string::npos) description += feature;
    }
  }
  return description;
}

std::optional<GemmProvider> recorded_gemm(const std::filesystem::path& path) {
  std::string name;
  std::ifstream(path) >> name;
  return gemm_named(name);
}

/// Throws InputError if the cache cannot keep it.
GemmProvider timed_gemm(GemmKind kind) {
  RunningDigest key;
  key.add(fmt::format("{} {} {}", cpu_description(), TORCH_VERSION, static_cast<int>(kind)));
  const std::filesystem::path path = data::cache_path(key.value(), "gemm");
  if (const auto recorded = recorded_gemm(path)) return *recorded;

  data::Draft draft(path);
  const GemmProvider faster = ops::cpu::faster_gemm(kind);
  // Another job may have finished first, and be running on its own outcome.
  if (const auto recorded = recorded_gemm(path)) return *recorded;
  draft.append(fmt::format("{}\n", gemm_names.at(static_cast<size_t>(faster))));
  draft.publish();
  return faster;
}

}  // namespace

std::vector<GemmProvider> choose_gemms(Topology::Precision precision, const Notify& notify) {
  std::vector<GemmKind> kinds = {GemmKind::Fp32};
  if (ops::activation_type(precision) == at::kBFloat16) {
    kinds.insert(kinds.end(), {GemmKind::Bf16, GemmKind::Bf16IntoFp32});
  }
  const std::optional<GemmProvider> forced = forced_gemm();
  std::vector<GemmProvider> gemms;
  try {
    for (const GemmKind kind : kinds) {
      const bool has_choice = ops::cpu::libtorch_has(kind);
      gemms.push_back(!has_choice ? GemmProvider::Own : forced ? *forced : timed_gemm(kind));
      // Our bf16 product is timed with the fp32 one that it will call.
      ops::cpu::use_gemm(kind, gemms.back());
    }
  } catch (const InputError& error) {
    notify(fmt::format(
        "warning: using actorpp's own matrix product untimed, as no timing can be kept: {}",
        error.what()));
    gemms.resize(kinds.size(), GemmProvider::Own);
  }
  return gemms;
}

void use_gemms(const std::vector<GemmProvider>& gemms) {
  for (size_t kind = 0; kind < gemms.size(); ++kind) {
    ops::cpu::use_gemm(static_cast<GemmKind>(kind), gemms[kind]);
  }
}

}  // namespace actorpp
