#include "store/companions.hpp"

#include <algorithm>
#include <system_error>

#include "store/run_folder.hpp"

namespace actorpp {

namespace fs = std::filesystem;

bool is_companion(const fs::path& within_folder) {
  if (within_folder.parent_path() == template_folder) return within_folder.extension() == ".jinja";
  // The data script writes this class for some tokenizers.
  return within_folder == "tokenization_as_trained.py" || within_folder == generation_config ||
         std::ranges::count(tokenizer_files, within_folder) > 0;
}

bool has_chat_template(const Companions& companions) {
  const auto config = companions.find("tokenizer_config.json");
  return companions.contains("chat_template.jinja") ||
         (config != companions.end() &&
          config->second.find(R"("chat_template")") != std::string::npos);
}

Companions read_companions(const fs::path& folder) {
  Companions companions;
  if (folder.empty()) return companions;
  for (const fs::path& inner : {fs::path(), fs::path(template_folder)}) {
    std::error_code absent;
    for (const auto& entry : fs::directory_iterator(folder / inner, absent)) {
      const fs::path name = inner / entry.path().filename();
      if (is_companion(name) && entry.is_regular_file()) companions[name] = read_file(entry);
    }
  }
  return companions;
}

std::map<std::string, FileDigest> write_companions(const Companions& companions,
                                                   const fs::path& to) {
  std::map<std::string, FileDigest> written;
  for (const auto& [name, content] : companions) written[name] = write_file(to / name, content);
  if (fs::exists(to / template_folder)) sync_folder(to / template_folder);
  return written;
}

}  // namespace actorpp
