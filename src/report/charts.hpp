#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "actorpp/events.hpp"
#include "report/metrics.hpp"
#include "report/profile.hpp"

// Inline SVG, whose classes the page's style sheet colours.
namespace actorpp::report {

/// `text` as it may stand in an element or a quoted attribute.
std::string escaped(std::string_view text);

struct Curve {
  const std::vector<Point>& line;
  const std::vector<Point>& dots;
  const std::vector<RebalanceEvent>& moves;
  bool from_zero = false;
};

std::string curve_chart(const Curve& curve);

/// A row for each block, and in it a cell for each expert, as dark as its tokens are many.
std::string load_chart(const std::map<int, std::vector<int64_t>>& load);

/// A row for each stage, on an axis that ends at `axis_seconds`.
std::string timeline_chart(const Timeline& timeline, double axis_seconds);

}  // namespace actorpp::report
