#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace actorpp {

/// The most pieces x chunks that a schedule may have. Every rank holds the whole schedule.
inline constexpr int64_t max_schedule_forwards = int64_t{1} << 24;

enum class ActionKind : uint8_t {
  Forward,
  BackwardInput,   // B: the gradient of the piece's input
  BackwardWeight,  // W: the gradients of its weights
  Backward,        // both at once; the input's gradient leaves at the end
};

/// One microbatch through one piece, a consecutive run of the model's layers.
struct Action {
  ActionKind kind = ActionKind::Forward;
  int piece = 0;
  int microbatch = 0;
  bool operator==(const Action&) const = default;
};

/// What every stage does in one step, in order.
struct Schedule {
  std::string name;
  int chunks = 0;
  std::vector<int> stage_of_piece;           // in model order
  std::vector<std::vector<Action>> actions;  // by stage
  /// By stage, or empty: the ascending indices of the forwards that overlap the next action, which
  /// is another piece's backward. Such a pair waits for both inputs, and sends both results at its
  /// end.
  std::vector<std::vector<int>> overlapped;

  int stages() const { return static_cast<int>(actions.size()); }
  int pieces() const { return static_cast<int>(stage_of_piece.size()); }
};

/// What one microbatch costs in one piece. Any units will do, if all pieces share them.
struct PieceCost {
  double forward = 1;
  double backward_input = 1;
  double backward_weight = 1;
  double transfer = 0;  // to or from the next piece, if that is on another stage
  double memory = 1;    // held from F's start to W's end
  std::optional<double> memory_until_weight;  // what is held from B's end on, if that differs
  /// The parts of `forward` and `backward_input` that wait for the experts' all-to-all. In an
  /// overlapped pair, the other action's compute hides them.
  double forward_exchange = 0;
  double backward_exchange = 0;
};

/// `whole_share` is one microbatch through all of a stage's pieces, which share it equally.
std::vector<PieceCost> equal_piece_costs(const std::vector<int>& stage_of_piece,
                                         const PieceCost& whole_share = {});

struct ScheduleRequest {
  int stages = 1;
  int chunks = 1;
  std::optional<int> virtual_stages;   // empty: the schedule's own default
  std::vector<PieceCost> costs;        // by piece, for schedules that search; empty: all alike
  std::optional<double> memory_limit;  // a stage; empty: the most that 1F1B would hold
  std::vector<int> stage_of_piece;     // for schedules that search; empty: theirs to choose
  PieceCost whole_share;               // without `costs`: see equal_piece_costs
  bool barrier = true;                 // false: a search minimizes the period, not the makespan
};

/// A verified schedule, by name or from a .csv file. Throws InputError.
Schedule make_schedule(const std::string& name, const ScheduleRequest& request);

/// A verified schedule from PyTorch's compute-only format, with the stages, pieces and chunks that
/// the file has. Throws InputError.
Schedule read_schedule_csv(const std::filesystem::path& file);

/// Whether make_schedule would take `name` for a file.
bool is_schedule_file(const std::string& name);

/// The built-in names, then the added ones.
std::vector<std::string> schedule_names();

/// Each `stage_of_piece` that make_schedule may return for these arguments, so that a model can be
/// split first. Only `auto` has several. Throws InputError.
std::vector<std::vector<int>> piece_placements(const std::string& name, int stages,
                                               std::optional<int> virtual_stages = {});

/// Throws InputError for a missing, repeated or misordered action, or a deadlock.
void verify(const Schedule& schedule);

/// Makes `name` known to make_schedule, and so to topologies. A built-in name is refused.
using ScheduleGenerator = std::function<Schedule(const ScheduleRequest&)>;
void add_schedule(const std::string& name, ScheduleGenerator generator);

/// "2F0", "2I0", "2W0" or "2B0": piece, kind and microbatch, as PyTorch writes them.
std::string to_string(const Action& action);

/// An action as it ran or was simulated, in seconds on a clock that all workers share.
struct Span {
  Action action;
  double begin = 0;
  double end = 0;
};

}  // namespace actorpp
