#pragma once

#include <optional>
#include <string>

#include "report/metrics.hpp"
#include "report/profile.hpp"

namespace actorpp::report {

/// report.html: one file that loads nothing and runs no script.
std::string html_page(const std::string& run_name, const History& history,
                      const std::optional<Profile>& profile);

}  // namespace actorpp::report
