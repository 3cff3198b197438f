#include "site/site.hpp"

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <optional>

#include "site/folders.hpp"

namespace actorpp::site {
namespace {

namespace fs = std::filesystem;

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

bool is_there(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(path, unreadable);
}

/// The program or the shared library that this code is in.
fs::path own_binary() {
  Dl_info symbol;
  link_map* binary = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_binary), &symbol, reinterpret_cast<void**>(&binary),
          RTLD_DL_LINKMAP);
  return *binary->l_name == '\0' ? fs::read_symlink("/proc/self/exe") : fs::path(binary->l_name);
}

fs::path find(const fs::path& installed_folder, const fs::path& name) {
  const fs::path here = own_binary().lexically_normal().parent_path();
  const fs::path moved = here / installed_folder.lexically_relative(ACTORPP_PROGRAM_FOLDER);
  for (const fs::path& folder : {here, moved.lexically_normal()}) {
    if (is_there(folder / name)) return folder / name;
  }
  std::error_code gone;
  const fs::path within = here.lexically_relative(fs::canonical(ACTORPP_TOP_BUILD_FOLDER, gone));
  const bool built_here = !within.empty() && *within.begin() != "..";
  return (built_here ? ACTORPP_BUILD_FOLDER : installed_folder) / name;
}

}  // namespace

fs::path data_script() {
  if (const auto named = variable("ACTORPP_DATA_SCRIPT")) return *named;
  return find(ACTORPP_DATA_FOLDER, "actorpp_data.py");
}

fs::path cuda_module() {
  if (const auto named = variable("ACTORPP_CUDA_MODULE")) return *named;
  return find(ACTORPP_MODULE_FOLDER, "libactorpp-cuda.so");
}

fs::path topology_schema() { return find(ACTORPP_DATA_FOLDER, "topology.schema.json"); }

std::string python() { return variable("ACTORPP_PYTHON").value_or(ACTORPP_BUILD_PYTHON); }

}  // namespace actorpp::site
