#include "report/charts.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/text.hpp"

namespace actorpp::report {
namespace {

constexpr double left_margin = 58;

/// Maps values to pixels.
struct Scale {
  double low = 0;
  double high = 1;
  double from = 0;
  double to = 1;

  double operator()(double value) const {
    return high > low ? std::lerp(from, to, (value - low) / (high - low)) : (from + to) / 2;
  }

  /// At most `most` + 1 round values.
  std::vector<double> ticks(int most, double least_gap = 0) const {
    const double wanted = std::max((high - low) / most, least_gap);
    if (!std::isnormal(wanted)) return {low};
    const double power = std::pow(10, std::floor(std::log10(wanted)));
    const double ratio = wanted / power;
    const double gap = power * (ratio <= 1 ? 1 : ratio <= 2 ? 2 : ratio <= 5 ? 5 : 10);
    std::vector<double> ticks;
    for (int index = 0; index <= most; ++index) {
      const double tick = (std::ceil(low / gap) + index) * gap;
      if (tick <= high) ticks.push_back(tick);
    }
    return ticks;
  }
};

std::string svg(double width, double height, const std::string& content) {
  return fmt::format(R"(<svg viewBox="0 0 {} {:.0f}" role="img">{}</svg>)", width, height, content);
}

std::string label(double x, double y, const char* style, const std::string& text) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" class="{}">{}</text>)", x, y, style, text);
}

std::string rule(double x1, double y1, double x2, double y2, const char* style,
                 const std::string& title = "") {
  return fmt::format(R"(<path d="M{:.1f} {:.1f}L{:.1f} {:.1f}" class="{}">{}</path>)", x1, y1, x2,
                     y2, style, title.empty() ? "" : "<title>" + title + "</title>");
}

/// The finite points, as the means of equal runs if there are more than a chart can show.
std::vector<Point> visible(std::vector<Point> points) {
  constexpr size_t most_points = 500;
  std::erase_if(points, [](const Point& point) { return !std::isfinite(point.value); });
  const size_t run = (points.size() + most_points - 1) / most_points;
  std::vector<Point> means;
  for (size_t first = 0; first < points.size(); first += run) {
    const size_t count = std::min(run, points.size() - first);
    Point sum;
    for (size_t index = first; index < first + count; ++index) {
      sum = {sum.step + points[index].step, sum.value + points[index].value};
    }
    means.push_back({sum.step / count, sum.value / count});
  }
  return means;
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char character : text) {
    const bool markup = std::string_view("<>&\"'").find(character) != std::string_view::npos;
    safe += markup ? fmt::format("&#{};", static_cast<int>(character)) : std::string(1, character);
  }
  return safe;
}

std::string curve_chart(const Curve& curve) {
  const std::vector<Point> line = visible(curve.line);
  const std::vector<Point> dots = visible(curve.dots);
  if (line.empty()) return "<p class=note>No step has a value yet.</p>";
  std::vector<Point> all = line;
  all.insert(all.end(), dots.begin(), dots.end());
  const auto [least, most] = std::ranges::minmax(all, {}, &Point::value);
  const double room = (most.value - (curve.from_zero ? 0 : least.value)) * 0.06;
  const Scale x{curve.line.front().step, curve.line.back().step, left_margin, 515};
  const Scale y{curve.from_zero ? 0 : least.value - room, most.value + room, 200, 8};

  std::string content;
  for (const double tick : y.ticks(6)) {
    content += rule(x.from, y(tick), x.to, y(tick), "grid") +
               label(x.from - 8, y(tick) + 4, "right", fmt::format("{:.7g}", tick));
  }
  for (const double tick : x.ticks(7, 1)) {
    content += label(x(tick), y.from + 18, "middle", fmt::format("{:.0f}", tick));
  }
  content += label(x.from - 16, y.from + 18, "right", "step");
  for (const RebalanceEvent& move : curve.moves) {
    const double at = x(static_cast<double>(move.step));
    content += rule(at, y.from, at, y.to, "move",
                    fmt::format("step {}: {} to {}", move.step, move.from, move.to));
  }
  content += R"(<polyline class="curve" points=")";
  for (const Point& point : line) {
    content += fmt::format("{:.1f},{:.1f} ", x(point.step), y(point.value));
  }
  // A round cap on a line of no length makes a lone point visible.
  content += fmt::format(R"({:.1f},{:.1f}"/>)", x(line.back().step), y(line.back().value));
  for (const Point& point : dots) {
    content += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3.5" class="eval">)"
                           "<title>step {:.0f}: {:.4f}</title></circle>",
                           x(point.step), y(point.value), point.step, point.value);
  }
  return svg(530, 226, content);
}

std::string load_chart(const std::map<int, std::vector<int64_t>>& load) {
  constexpr double row = 16;
  constexpr double right = 1020;
  std::string content;
  double top = 0;
  for (const auto& [block, tokens] : load) {
    const auto experts = static_cast<double>(tokens.size());
    const double mean = std::reduce(tokens.begin(), tokens.end(), 0.0) / experts;
    if (!(mean > 0)) continue;
    const double width = (right - left_margin) / experts;
    content += label(left_margin - 8, top + 12, "right", fmt::format("block {}", block));
    for (size_t expert = 0; expert < tokens.size(); ++expert) {
      content +=
          fmt::format(R"(<rect x="{:.1f}" y="{}" width="{:.1f}" height="{}" class="compute" )"
                      R"(opacity="{:.2f}"><title>expert {}: {} tokens</title></rect>)",
                      left_margin + width * expert, top, width, row - 1,
                      std::min(1.0, tokens[expert] / mean / 2), expert, tokens[expert]);
    }
    content +=
        label(1085, top + 12, "right", fmt::format("{:.2f}x", std::ranges::max(tokens) / mean));
    top += row;
  }
  return svg(1090, top, content);
}

std::string timeline_chart(const Timeline& timeline, double axis_seconds) {
  constexpr std::array styles = {"forward", "input", "weight", "backward"};
  constexpr double text_height = 14;
  const double stages = static_cast<double>(timeline.stages.size());
  const double row = std::min(28.0, 512 / stages);
  const Scale x{0, axis_seconds, left_margin, 1070};

  std::string content;
  const bool milliseconds = axis_seconds < 2;
  for (const double tick : x.ticks(12)) {
    content +=
        rule(x(tick), 0, x(tick), row * stages + 2, "grid") +
        label(x(tick), row * stages + 16, "middle",
              fmt::format("{:g} {}", milliseconds ? tick * 1e3 : tick, milliseconds ? "ms" : "s"));
  }
  const auto label_every = static_cast<size_t>(std::ceil(text_height / row));
  for (size_t stage = 0; stage < timeline.stages.size(); ++stage) {
    const double top = row * static_cast<double>(stage);
    const double baseline = top + row / 2 + 4;
    if (stage % label_every == 0) {
      content += label(x.from - 8, baseline, "right", fmt::format("stage {}", stage));
    }
    for (const auto& [action, begin, end] : timeline.stages[stage]) {
      const double width = x(end) - x(begin);
      const double gap = width > 4 ? 0.8 : 0;
      content +=
          fmt::format(R"(<rect x="{:.2f}" y="{:.2f}" width="{:.2f}" height="{:.2f}" class="{}">)"
                      "<title>piece {}, microbatch {}: {}</title></rect>",
                      x(begin), top + row * 0.06, width - gap, row * 0.88,
                      styles.at(static_cast<size_t>(action.kind) % styles.size()), action.piece,
                      action.microbatch, seconds_text(end - begin));
      const std::string number = std::to_string(action.microbatch);
      if (row >= text_height && width > 3 + 6.5 * static_cast<double>(number.size())) {
        content += label(x(begin) + (width - gap) / 2, baseline, "middle inside", number);
      }
    }
  }
  return svg(1090, row * stages + 22, content);
}

}  // namespace actorpp::report
