#include "report/page.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/text.hpp"
#include "report/charts.hpp"
#include "report/units.hpp"

namespace actorpp::report {
namespace {

constexpr const char* style_sheet = R"(
:root{--ink:#1c2430;--soft:#5b6675;--line:#e2e6ec;--card:#fff;--page:#f4f6f9}
@media(prefers-color-scheme:dark){
:root{--ink:#e6eaf0;--soft:#9aa5b4;--line:#333b47;--card:#1d232c;--page:#14181e}}
body{font:15px/1.45 system-ui,sans-serif;color:var(--ink);background:var(--page);
max-width:1130px;margin:0 auto;padding:24px 16px}
h1{font-size:24px;margin:0;overflow-wrap:anywhere}h2{font-size:16px;margin:0 0 8px}
h3{font-size:14px;font-weight:500;margin:10px 0 4px}
section{background:var(--card);border:1px solid var(--line);border-radius:8px;padding:14px 18px;
margin-top:14px;overflow-x:auto}
.row{display:flex;flex-wrap:wrap;column-gap:14px}.row>*{flex:1 1 380px}.row>.fact{flex-basis:110px}
.fact b{display:block;font-size:22px}.note,.fact span,th{color:var(--soft)}
.note{margin:4px 0 0;font-size:13px}ul{margin:0;padding-left:20px}
h2 small{float:right;font-weight:400;font-size:13px;color:var(--soft)}
i{display:inline-block;width:10px;height:10px;border-radius:2px;margin:0 5px 0 14px}
svg{width:100%;display:block}text{font-size:12px;fill:var(--soft)}
.middle{text-anchor:middle}.right{text-anchor:end}
.inside{fill:#fff;font-size:11px;pointer-events:none}.grid{stroke:var(--line)}
.curve{fill:none;stroke:#3b76d1;stroke-width:2;stroke-linejoin:round;stroke-linecap:round}
.forward,.compute{--c:#3b76d1}.backward,.input{--c:#1f9178}.weight,.eval,.transfer{--c:#cf7a1d}
.optimizer,.move{--c:#9160c9}.wait{--c:var(--line)}.memory{--c:#7d8999}
rect,circle{fill:var(--c)}i,.bar span{background:var(--c)}
path.move{stroke:var(--c);stroke-width:2;stroke-dasharray:5 3}
table{width:100%;border-collapse:collapse;font-size:14px;font-variant-numeric:tabular-nums}
td,th{text-align:right;padding:4px 7px;white-space:nowrap;font-weight:400}
dl{display:grid;grid-template-columns:max-content 1fr;gap:2px 18px;margin:0;font-size:14px}
dt{color:var(--soft)}dd{margin:0;overflow-wrap:anywhere}
td{border-top:1px solid var(--line)}.bar{display:flex;height:14px;min-width:90px}
)";

std::string key(const char* style, const char* meaning) {
  return fmt::format("<i class={}></i>{}", style, meaning);
}

std::string section(const char* id, const char* title, const std::string& keys,
                    const std::string& content) {
  return fmt::format("<section id={}><h2>{}<small>{}</small></h2>\n{}</section>\n", id, title, keys,
                     content);
}

std::string status(const History& history) {
  if (history.end) {
    return fmt::format("{} after step {}.",
                       history.end->interrupted ? "Stopped by a signal" : "Finished",
                       history.end->step);
  }
  return fmt::format("Still running, or crashed, after step {:.0f}.",
                     history.loss.empty() ? 0 : history.loss.back().step);
}

std::string facts(const History& history, const std::optional<Profile>& profile) {
  std::string all;
  const auto add = [&](const std::string& value, const char* meaning) {
    all += fmt::format("<section class=fact><b>{}</b><span>{}</span></section>", value, meaning);
  };
  if (!history.loss.empty()) add(figure(history.loss.back().value), "last loss");
  if (!history.eval_loss.empty()) add(figure(history.eval_loss.back().value), "last eval loss");
  if (profile) {
    double busy = 0;
    for (const StageLoad& stage : profile->stages) {
      busy += stage.compute_seconds + stage.update_seconds;
    }
    add(figure(profile->input_tokens_per_second.value_or(profile->tokens_per_second)),
        profile->input_tokens_per_second ? "tokens/s" : "scored tokens/s");
    add(figure(profile->tflops), "TFLOP/s");
    add(seconds_text(profile->step_seconds), "a step");
    add(percent_text(busy / profile->stages.size() / profile->step_seconds), "stages busy");
  }
  return "<div class=row>" + all + "</div>\n";
}

std::string settings_list(const std::vector<Setting>& settings) {
  std::string items;
  for (const auto& [name, value] : settings) {
    items += fmt::format("<dt>{}<dd>{}\n", escaped(name), escaped(value));
  }
  return items.empty() ? "" : section("settings", "Settings", "", "<dl>" + items + "</dl>");
}

std::string advice(const Profile& profile) {
  std::string items;
  for (const std::string& sentence : profile.advice) items += "<li>" + escaped(sentence) + "</li>";
  return section("advice", "Advice", "", "<ul>" + items + "</ul>");
}

std::string curves(const History& history) {
  const std::string moves = history.moves.empty() ? "" : key("move", "rebalance");
  const std::string evals = history.eval_loss.empty() ? "" : key("eval", "eval");
  const bool has_inputs = !history.input_tokens_per_second.empty();
  const auto& speed = has_inputs ? history.input_tokens_per_second : history.tokens_per_second;
  return "<div class=row>" +
         section("loss", "Loss", evals + moves,
                 curve_chart({history.loss, history.eval_loss, history.moves})) +
         section("throughput", has_inputs ? "Throughput, tokens/s" : "Throughput, scored tokens/s",
                 moves, curve_chart({speed, {}, history.moves, true})) +
         section("lr", "Learning rate", "", curve_chart({history.lr, {}, {}, true})) +
         section("grad_norm", "Gradient norm, before clipping", "",
                 curve_chart({history.grad_norm, {}, {}, true})) +
         "</div>\n";
}

std::string experts(const History& history) {
  if (history.expert_load.empty()) return "";
  const std::string loss = history.balance_loss.empty()
                               ? ""
                               : "<div class=row>" +
                                     section("balance_loss", "Balancing loss", "",
                                             curve_chart({history.balance_loss, {}, {}, true})) +
                                     "<div></div></div>";
  return section("experts", "Tokens by expert", "",
                 load_chart(history.expert_load) +
                     "<p class=note>In the last step. An even share is half dark. The figure is "
                     "the busiest expert's tokens over the mean.</p>") +
         loss;
}

std::string moves(const History& history) {
  std::string items;
  for (const RebalanceEvent& move : history.moves) {
    items += fmt::format("<li>After step {}, layers went from {} to {}.</li>", move.step, move.from,
                         move.to);
  }
  return items.empty() ? "" : section("moves", "Rebalancing", "", "<ul>" + items + "</ul>");
}

std::string timelines(const Profile& profile) {
  const double axis = std::max(profile.measured.seconds, profile.predicted.seconds);
  std::string content;
  bool split = false;
  for (const Timeline* timeline : {&profile.measured, &profile.predicted}) {
    if (timeline->stages.empty()) continue;
    split |= std::ranges::any_of(timeline->stages[0], [](const Span& span) {
      return span.action.kind == ActionKind::BackwardWeight;
    });
    const std::string title =
        timeline->step > 0
            ? fmt::format("Measured: step {}", timeline->step)
            : fmt::format("Predicted from each layer's mean time: {} a step, against {} measured",
                          seconds_text(timeline->seconds), seconds_text(profile.step_seconds));
    const bool moved = profile.measured.blocks != profile.predicted.blocks;
    content += fmt::format("<h3>{}{}</h3>{}\n", title,
                           moved ? fmt::format(", with layers {}", timeline->blocks) : "",
                           timeline_chart(*timeline, axis));
  }
  const std::string backward =
      split ? key("input", "input gradient") + key("weight", "weight gradient")
            : key("backward", "backward");
  return section(
      "timeline", "Timeline", key("forward", "forward") + backward,
      content + "<p class=note>Each stage's first worker. Numbers are microbatches.</p>");
}

std::string stage_table(const Profile& profile) {
  const auto part = [](const char* style, double share) {
    return fmt::format(R"(<span class={} style="width:{:.1f}%"></span>)", style, 100 * share);
  };
  int64_t most_bytes = 1;
  for (const StageLoad& stage : profile.stages) {
    most_bytes = std::max(most_bytes, stage.peak_memory_bytes);
  }
  std::string rows =
      "<tr><th>stage<th>blocks<th width=28%><th>compute<th>optimizer<th>transfer<th>wait"
      "<th width=12%><th>peak memory<th>predicted\n";
  for (size_t index = 0; index < profile.stages.size(); ++index) {
    const StageLoad& stage = profile.stages[index];
    std::string bar;
    std::string times;
    for (const auto& [style, seconds] :
         {std::pair("compute", stage.compute_seconds), std::pair("optimizer", stage.update_seconds),
          std::pair("transfer", stage.transfer_seconds), std::pair("wait", stage.wait_seconds)}) {
      bar += part(style, seconds / profile.step_seconds);
      times += "<td>" + seconds_text(seconds);
    }
    const auto bytes = static_cast<double>(stage.peak_memory_bytes);
    rows += fmt::format(
        "<tr><td>{}<td>{}<td><div class=bar>{}</div>{}<td><div class=bar>{}</div>"
        "<td>{}<td>{}\n",
        index, fmt::join(stage.blocks, "+"), bar, times,
        part("memory", bytes / static_cast<double>(most_bytes)), bytes_text(bytes),
        stage.predicted_memory_bytes > 0 ? bytes_text(stage.predicted_memory_bytes) : "-");
  }
  return section("stages", "Load and memory",
                 key("compute", "compute") + key("optimizer", "optimizer") +
                     key("transfer", "transfer") + key("wait", "wait"),
                 "<table>" + rows +
                     "</table><p class=note>Times are means for one step. Memory is "
                     "that of the whole rank that hosts the stage.</p>");
}

std::string operator_table(const OperatorTable& table) {
  constexpr double least_share = 0.001;
  std::string rows =
      "<tr><th>operator<th>calls<th>time<th>of the step<th width=30%><th>of its "
      "ceiling<th>ceiling\n";
  for (const OperatorRow& row : table.rows) {
    if (row.share < least_share) continue;
    rows +=
        fmt::format(R"(<tr><td>{}<td>{}<td>{}<td>{:.1f}%<td><div class=bar><span class=compute )"
                    R"(style="width:{:.1f}%"></span></div><td>{}<td>{})"
                    "\n",
                    escaped(row.name), row.calls > 0 ? fmt::format("{:.6g}", row.calls) : "-",
                    seconds_text(row.seconds), 100 * row.share, 100 * row.share,
                    row.bound.empty() ? "-" : percent_text(row.ceiling_share),
                    row.bound.empty()      ? "-"
                    : row.bound == "flops" ? "FLOP"
                                           : "memory");
  }
  const std::string ceilings =
      table.ceilings.bytes == 0
          ? "The ceilings are measured when the run ends, if the device has room."
          : fmt::format(
                "The ceilings are measured: {} TFLOP/s and {}/s. Tensors that stay in a "
                "cache can pass the second.",
                figure(table.ceilings.flops / 1e12), bytes_text(table.ceilings.bytes));
  return section("operators", "Operators", "",
                 fmt::format("<table>{}</table><p class=note>Means for one worker in steps {} to "
                             "{}, without operators under 0.1%. {}</p>",
                             rows, table.first_step, table.last_step, ceilings));
}

}  // namespace

std::string html_page(const std::string& run_name, const History& history,
                      const std::optional<Profile>& profile, const std::vector<Setting>& settings,
                      const std::optional<OperatorTable>& operators) {
  std::string page = fmt::format(
      "<!doctype html>\n<html lang=en><head><meta charset=utf-8>"
      "<meta name=viewport content=\"width=device-width\">"
      "<title>{0} · actorpp</title><style>{1}</style></head>\n<body><h1>{0}</h1>\n",
      escaped(run_name), style_sheet);
  if (profile) page += "<p class=note>" + escaped(profile->description) + "</p>";
  page += fmt::format("<p class=note>{} {}</p>\n", status(history),
                      profile ? fmt::format("Speeds are those of steps {} to {}.",
                                            profile->first_step, profile->last_step)
                              : "It has saved no timings, so there is no timeline or advice.");
  page += facts(history, profile) + settings_list(settings);
  if (profile) page += advice(*profile);
  page += curves(history) + experts(history);
  if (profile) page += timelines(*profile) + stage_table(*profile);
  if (operators) page += operator_table(*operators);
  return page + moves(history) + "</body></html>\n";
}

}  // namespace actorpp::report
