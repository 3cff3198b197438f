#pragma once

#include <fmt/format.h>

#include <cmath>
#include <string>

namespace actorpp::report {

/// At least three significant digits, and never an exponent above 0.001. A dash if undefined.
inline std::string figure(double value) {
  if (!std::isfinite(value)) return "-";
  return std::abs(value) >= 99.95 ? fmt::format("{:.0f}", value) : fmt::format("{:#.3g}", value);
}

/// "42 s", "17 min", "3.5 h".
inline std::string long_time_text(double seconds) {
  if (seconds < 100) return fmt::format("{:.{}f} s", seconds, seconds < 10 ? 1 : 0);
  return seconds < 6000 ? fmt::format("{:.0f} min", seconds / 60)
                        : fmt::format("{:.1f} h", seconds / 3600);
}

inline std::string percent_text(double share) { return fmt::format("{:.0f}%", 100 * share); }

}  // namespace actorpp::report
