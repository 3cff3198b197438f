#pragma once

#include <string>
#include <vector>

namespace actorpp::cli {

struct OfferedOption {
  std::vector<std::string> short_names;  // without dashes
  std::vector<std::string> long_names;
  std::string purpose;
  bool takes_value = false;
};

struct OfferedCommand {
  std::string name;  // empty for the program itself
  std::string purpose;
  std::vector<OfferedOption> options;
};

/// For "bash", "zsh" or "fish". It completes commands, options, the keys after --set, and files.
std::string completion_script(const std::string& shell,
                              const std::vector<OfferedCommand>& commands);

}  // namespace actorpp::cli
