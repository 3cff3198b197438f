#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "actorpp/events.hpp"
#include "actorpp/sampling.hpp"
#include "program/instruction.hpp"
#include "protocol/collective.hpp"
#include "protocol/progress.hpp"

// Everything that actors say to each other. The protocol needs no order of delivery: the supervisor
// gives one order at a time, or a step ahead, and a message that comes early waits its turn. Only
// between a client and the supervisor must messages keep their order.
namespace actorpp::protocol {

/// Tensors in a real run, anything in a simulation.
using Payload = std::shared_ptr<void>;

enum class Role : uint8_t { Stage, Group, Inbox, Supervisor, Client, Snapshots };

struct Address {
  Role role = Role::Supervisor;
  int index = 0;  // a worker; for a client or the snapshots, a rank
};

inline constexpr int supervisor_rank = 0;

/// The rank on which an actor lives.
inline int rank_of(Address address, const Layout& layout) {
  if (address.role == Role::Supervisor) return supervisor_rank;
  const bool is_rank = address.role == Role::Client || address.role == Role::Snapshots;
  return is_rank ? address.index : layout.rank_of(address.index);
}

// Orders, from the supervisor to every stage.

struct Prepare {
  bool reference = false;  // load the weights that an Objective refers to, until the next Prepare
};
/// After its update, each worker copies its part of the state to memory that outlives the ranks.
struct Snapshot {
  Progress progress;
  int64_t kept_step = 0;  // of the newest whole snapshot, which must stay
};
struct Update {
  int64_t update = 0;  // counts from 1
  double lr = 0;
  double gradient_scale = 1;
  bool skip = false;  // only clear the gradients
  std::optional<Snapshot> snapshot;
};
struct Train {
  int64_t step = 0;
  int64_t first_sample = 0;
  bool with_spans = false;
  int64_t samples = 0;
  double loss_scale = 1;
  bool with_operators = false;
  /// If set, the step runs ahead: it is given while the step before is under way, and starts as
  /// soon as that ends, as if this were its update. A Verdict follows.
  std::optional<Update> assumed;
};
/// Unless it `holds`, the step that ran ahead is abandoned, and an Update follows.
struct Verdict {
  Update update;
  bool holds = false;
};
struct Evaluate {
  int64_t first_sample = 0;
  int64_t samples = 0;
  bool predicts = false;
  bool of_reference = false;  // under the cross-entropy, whatever the Objective
};
struct Decode {
  std::vector<int64_t> tokens;  // the prompt, and after that the token last chosen
  int64_t generated = 0;
  Sampling sampling;
  bool restarts = false;  // `tokens` are the whole text so far, and the caches are emptied
};
struct Save {
  int64_t step = 0;
};
struct Move {
  std::vector<int> blocks;
  std::vector<int> recompute;
};
struct SetOffload {
  Topology::Offload offload;
};

struct Export {
  bool joins = false;  // the second round, for the weights that no worker had whole
};
/// The Done comes with a payload: the worker's slices of one parameter, each named by its offset.
struct Read {
  std::string name;
  bool gradient = false;
  double scale = 1;  // undoes the loss scale
};
using Order =
    std::variant<Prepare, Train, Update, Evaluate, Decode, Save, Move, Export, Read, SetOffload>;

// From stage to stage, with a payload.

// A StageInput is such a message too.

/// A bucket's weights and optimizer state.
struct Handover {
  int bucket = 0;
};

// Between the ranks' keepers of snapshots.

/// One worker's part of a snapshot.
struct SnapshotPart {
  uint64_t start = 0;  // tells the starts of a run apart
  int64_t step = 0;
  int worker = 0;
  int workers = 1;
  auto operator<=>(const SnapshotPart&) const = default;
};
/// To the rank whose host is to have the part too. It pulls the bytes, a run at a time.
struct CopySnapshot {
  SnapshotPart part;
  int from = 0;  // a rank whose host has it
  int to = 0;
  int64_t kept_step = 0;  // as in Snapshot
  /// A worker that resumes from it, and waits in its inbox. Otherwise the supervisor is told.
  std::optional<int> reader;
};
struct SnapshotRequest {
  CopySnapshot copy;
  int64_t offset = 0;
};
/// With the bytes as its payload. The last run comes with the part's record.
struct SnapshotBytes {
  SnapshotRequest request;
  std::string record;
};

// Within a process group.

/// All members of a group number its collectives, or its transfers to one member, alike.
struct CollectiveTag {
  GroupId group;
  int64_t number = 0;
  int rank = 0;  // of the member that is addressed, as one worker may be several
  auto operator<=>(const CollectiveTag&) const = default;
};
/// To a worker's inbox, which its stage reads within an instruction: a tensor from the member
/// `from`, or if that is the member itself, the end of a collective.
struct Awaited {
  CollectiveTag tag;
  int from = 0;
  auto operator<=>(const Awaited&) const = default;
};
/// Ends a worker's wait for a CopySnapshot. No collective has this number.
inline constexpr Awaited snapshot_copied{{.number = -1}};
/// From a stage to its own member of the replica group, with a BackgroundCollective.
struct StartCollective {
  CollectiveTag tag;
  CollectiveKind kind = CollectiveKind::AllReduce;
  bool frees_input = false;  // it ends only once no member reads what this one has sent
};
/// A gradient is sent as a view. Only the barrier keeps an update from overwriting it too soon.
inline bool awaits_readers(CollectiveKind kind, bool barrier) {
  return !barrier && kind != CollectiveKind::AllGather;
}
struct ShardRequest {
  CollectiveTag tag;
  int from = 0;
};
struct Shard {
  CollectiveTag tag;
  int from = 0;
  int round = 0;
  bool holds_weights = false;
};

// To the supervisor.

struct Tally {
  double loss = 0;  // summed
  int64_t scored = 0;
  int64_t correct = 0;
  int64_t input_tokens = 0;
  int64_t next_token = -1;  // from the worker that chose one
  double balance_loss = 0;  // a part of the mean
  int64_t terms = 0;        // what an Objective's sums are divided by
  std::vector<double> metrics;

  void add_metrics(std::span<const double> sums) {
    if (metrics.size() < sums.size()) metrics.resize(sums.size());
    for (size_t index = 0; index < sums.size(); ++index) metrics[index] += sums[index];
  }
};
struct ShardSquares {
  NormShard shard;
  double sum = 0;
};
struct TokenPrediction {
  int64_t sample = 0;
  int64_t place = 0;  // among the sample's scored tokens
  int64_t label = 0;
  int64_t prediction = 0;
  double loss = 0;
};

/// A stage has carried out the order.
struct Done {
  int worker = 0;
  Tally tally;
  WorkerProfile profile;
  std::vector<ShardSquares> squares;
  std::string notice;  // for the user, who gets each text once
  std::vector<TokenPrediction> predictions;
  std::vector<ExpertLoad> expert_load;  // of its own tokens
  std::string receipt;                  // for an Export's slices, if it wrote any
};
/// Where a worker is in its program.
struct WorkerProgress {
  /// From the likeliest cause of a stall to the least likely.
  enum class State : uint8_t { Running, ConnectingNccl, WaitingForNccl, WaitingForMessage, Idle };
  int worker = 0;
  int64_t counter = 0;  // grows with each instruction, each layer and each end of a GPU's work
  State state = State::Idle;
  Instruction instruction;
  int layer = -1;
};
/// From each rank at intervals, whatever its workers are doing.
struct Heartbeat {
  std::vector<WorkerProgress> workers;
};
/// A stage's part of the checkpoint is durable. It may come before or long after its Done.
struct Saved {
  int worker = 0;
  std::string receipt;
};
struct Published {};
/// A worker's part of the snapshot is on its host, and on another if there is one.
struct Snapshotted {};
struct Failure {
  bool bad_input = false;
  std::string text;
};

// From a client, the program that has the Runtime on one rank, to the supervisor.

/// Carried out once every client has asked for the same.
struct Request {
  enum class Kind : uint8_t {
    Train,  // the steps that are left, and then as Finish
    Step,   // Backward and Update
    Backward,
    Update,
    Evaluate,
    Generate,
    Share,  // only the first rank's note
    Parameter,
    Gradient,
    Save,
    Finish,     // the export, the last checkpoint and the last evaluation
    Reference,  // the Predictions of an Objective's reference for a handed batch
  };
  Kind kind = Kind::Train;
  std::optional<int64_t> handed;  // the samples of a batch that stands in for the data
  std::optional<double> lr;       // in place of the schedule's
  std::string name;
  std::vector<int64_t> prompt;
  Sampling sampling;

  bool operator==(const Request&) const = default;
};
struct Call {
  int rank = 0;
  Request request;
  bool listens = false;  // it wants News, and answers each with Heard
  std::string note;
  bool wants_predictions = false;  // it answers each Predictions with Heard too
  bool wants_tokens = false;       // likewise each Generated
};
struct Heard {};
/// Ends a Train after the step that is under way.
struct Interrupt {
  int rank = 0;
};
/// The client will call no more, which ends the job.
struct Leave {
  std::string text;  // for the clients that do
  bool by_exception = false;
};

// From the supervisor to clients.

struct News {
  Event event;
};
/// Of the samples of one Evaluate, in order.
struct Predictions {
  std::vector<Prediction> samples;
};

struct Generated {
  int64_t token = 0;
};
struct Reply {
  int64_t step = 0;  // steps taken
  Event result;
  std::vector<int64_t> tokens;
  std::string note;  // the first rank's
};
/// The job is over.
struct Stop {
  /// From Lost on, the ranks cannot end it together.
  enum class Reason : uint8_t { Left, BadInput, Failed, Lost, Stalled };
  Reason reason = Reason::Left;
  std::string text;
  bool frees_snapshots = false;
};

using Message = std::variant<Order, StageInput, Handover, Awaited, StartCollective, ShardRequest,
                             Shard, Done, Heartbeat, Saved, Published, Failure, Call, Heard,
                             Interrupt, Leave, News, Predictions, Generated, Reply, Stop, Verdict,
                             Snapshotted, CopySnapshot, SnapshotRequest, SnapshotBytes>;

struct Envelope {
  Address to;
  Message message;
  Payload payload;
  double sent_at = 0;  // on the clock that all ranks share
};

}  // namespace actorpp::protocol
