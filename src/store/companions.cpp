#include "store/companions.hpp"

#include <system_error>

#include "actorpp/error.hpp"
#include "store/run_folder.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;

constexpr const char* template_folder = "additional_chat_templates";

}  // namespace

std::map<std::string, FileDigest> copy_companions(const ExportSources& sources,
                                                  const fs::path& to) {
  std::map<std::string, FileDigest> copied;
  const auto copy = [&](const fs::path& from, const fs::path& name) {
    if (from.empty() || !fs::is_regular_file(from / name)) return;
    try {
      copied[name.string()] = write_file(to / name, read_file(from / name));
    } catch (const InputError& error) {
      throw RunError(error.what());
    }
  };
  copy(sources.model_folder, "generation_config.json");
  if (sources.tokenizer_folder.empty()) return copied;
  for (const char* name : tokenizer_files) copy(sources.tokenizer_folder, name);
  std::error_code absent;
  for (const auto& entry :
       fs::directory_iterator(sources.tokenizer_folder / template_folder, absent)) {
    copy(sources.tokenizer_folder, template_folder / entry.path().filename());
  }
  if (fs::exists(to / template_folder)) sync_folder(to / template_folder);
  return copied;
}

}  // namespace actorpp
