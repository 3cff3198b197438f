#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "actorpp/events.hpp"
#include "report/profile.hpp"

namespace actorpp::report {

/// An event as JSON. An EndEvent takes its figures from `profile`; without one they are null.
std::string event_line(const Event& event, const std::optional<Profile>& profile = std::nullopt);

/// Drops a last line that a crash left unfinished. Throws RunError if it cannot.
void drop_unfinished_line(const std::filesystem::path& file);

struct Point {
  double step = 0;
  double value = 0;  // NaN if undefined
};

/// The events of metrics.jsonl that count: a step that ran again replaces all that followed it.
struct History {
  std::vector<Point> loss;
  std::vector<Point> lr;
  std::vector<Point> grad_norm;
  std::vector<Point> tokens_per_second;        // scored
  std::vector<Point> input_tokens_per_second;  // the first release did not log them
  std::vector<Point> eval_loss;
  std::vector<RebalanceEvent> moves;
  std::vector<Point> balance_loss;
  std::map<int, std::vector<int64_t>> expert_load;  // of the last step, by block
  std::optional<EndEvent> end;                      // unless the run has crashed or is still going
};

enum class Damage { Refuse, PassOver };

/// `damage` is for a line that is no event. Throws InputError.
History read_history(const std::filesystem::path& file, Damage damage = Damage::Refuse);

}  // namespace actorpp::report
