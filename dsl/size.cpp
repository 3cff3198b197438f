#include "dsl/size.hpp"

#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <map>

#include "dsl/nearest.hpp"

namespace actorpp {

std::optional<int64_t> parse_bytes(std::string_view text) {
  static const std::map<std::string, double> units = {
      {"b", 1},        {"kb", 1e3},     {"mb", 1e6},    {"gb", 1e9}, {"tb", 1e12},
      {"k", 1e3},      {"m", 1e6},      {"g", 1e9},     {"t", 1e12}, {"kib", 0x1p10},
      {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  double number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  std::string unit = lower_case(text.substr(rest - text.data()));
  std::erase(unit, ' ');
  if (error != std::errc() || !units.contains(unit)) return std::nullopt;
  const double bytes = number * units.at(unit);
  if (std::isnan(bytes) || bytes < 1 || bytes > 1e18) return std::nullopt;
  return std::llround(bytes);
}

std::string exact_bytes_text(int64_t bytes) {
  if (bytes % 1'000'000'000 == 0) return fmt::format("{}GB", bytes / 1'000'000'000);
  if (bytes % 1'000'000 == 0) return fmt::format("{}MB", bytes / 1'000'000);
  return bytes % (1 << 20) == 0 ? fmt::format("{}MiB", bytes >> 20) : fmt::format("{}B", bytes);
}

}  // namespace actorpp
