#include <iostream>

#include "cli/commands.hpp"
#include "report/run_report.hpp"

namespace actorpp::cli {

int report_command(const std::filesystem::path& run_dir) {
  std::cout << write_html_report(run_dir).string() << '\n';
  return 0;
}

}  // namespace actorpp::cli
