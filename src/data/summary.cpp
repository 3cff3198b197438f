#include "data/summary.hpp"

#include <fmt/ranges.h>

#include "actorpp/front_end.hpp"

namespace actorpp::data {
namespace {

constexpr size_t max_left_out = 20;

void add_left_out(Summary::Form& form, const auto& fields) {
  for (const std::string& field : fields) {
    if (form.left_out.size() < max_left_out) form.left_out.insert(excerpt(field));
  }
}

}  // namespace

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Summary::Form, records, left_out)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Summary, forms, remarks, end_of_turn_tokens,
                                                dropped)

void Summary::add(const Record& record) {
  if (record.form.empty()) return;
  Form& form = forms[record.form];
  ++form.records;
  add_left_out(form, record.left_out);
}

void Summary::add(const Summary& other) {
  for (const auto& [fields, form] : other.forms) {
    forms[fields].records += form.records;
    add_left_out(forms[fields], form.left_out);
  }
  for (const auto& [remark, records] : other.remarks) remarks[remark] += records;
  end_of_turn_tokens.insert(other.end_of_turn_tokens.begin(), other.end_of_turn_tokens.end());
  dropped += other.dropped;
}

std::vector<std::string> Summary::notes() const {
  std::vector<std::string> lines;
  for (const auto& [fields, form] : forms) {
    if (form.left_out.empty() && forms.size() == 1) continue;
    lines.push_back(fmt::format("{} records are read as {}", form.records, fields));
    if (form.left_out.empty()) continue;
    lines.back() += fmt::format(R"(, without "{}"{})", fmt::join(form.left_out, R"(", ")"),
                                form.left_out.size() == max_left_out ? " and perhaps more" : "");
  }
  for (const auto& [remark, records] : remarks) {
    lines.push_back(fmt::format("warning: {} records {}", records, remark));
  }
  return lines;
}

std::string Summary::to_text() const {
  return nlohmann::json(*this).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

// The first release wrote none.
Summary Summary::from_text(const std::string& text) {
  return text.empty() ? Summary() : nlohmann::json::parse(text).get<Summary>();
}

}  // namespace actorpp::data
