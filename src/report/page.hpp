#pragma once

#include <optional>
#include <string>

#include "report/metrics.hpp"
#include "report/operators.hpp"
#include "report/profile.hpp"
#include "report/settings.hpp"

namespace actorpp::report {

/// report.html: one file that loads nothing and runs no script.
std::string html_page(const std::string& run_name, const History& history,
                      const std::optional<Profile>& profile,
                      const std::vector<Setting>& settings = {},
                      const std::optional<OperatorTable>& operators = {});

}  // namespace actorpp::report
