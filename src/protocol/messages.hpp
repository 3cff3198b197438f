#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "actorpp/events.hpp"

// Everything that actors say to each other. The protocol needs no order of delivery: the supervisor
// gives one order at a time, and a message that overtakes its order waits for it.
namespace actorpp::protocol {

/// Tensors in a real run, anything in a simulation.
using Payload = std::shared_ptr<void>;

enum class Role : uint8_t { Stage, Group, Inbox, Supervisor, Host };

struct Address {
  Role role = Role::Supervisor;
  int index = 0;  // a worker; for a host, a rank
};

// Orders, from the supervisor to every stage. Groups get Train and Move as well.

struct Prepare {};
struct Train {
  int64_t step = 0;
  int64_t first_sample = 0;
  bool with_spans = false;
};
struct Update {
  int64_t update = 0;  // counts from 1
  double lr = 0;
  double gradient_scale = 1;
  bool skip = false;  // only clear the gradients
};
struct Evaluate {
  int64_t first_sample = 0;
  int64_t samples = 0;
};
struct Decode {
  std::vector<int64_t> tokens;  // the prompt, and after that the token last chosen
  int64_t generated = 0;
};
struct Save {
  int64_t step = 0;
};
struct Move {
  std::vector<int> blocks;
  std::vector<int> recompute;
};
struct Export {};
using Order = std::variant<Prepare, Train, Update, Evaluate, Decode, Save, Move, Export>;

// From stage to stage, with a payload.

/// A microbatch's activations, or their gradients, for `piece` to take.
struct Carry {
  int piece = 0;
  int microbatch = 0;
  bool backward = false;
};
/// A bucket's weights and optimizer state.
struct Handover {
  int bucket = 0;
};

/// To a worker's inbox, with a payload: something that its stage waits for within an action.
struct Awaited {
  enum class Channel : uint8_t { TensorTeam, SequenceTeam, ReplicaGroup };
  Channel channel = Channel::TensorTeam;
  int from = 0;
  int64_t number = 0;

  auto operator<=>(const Awaited&) const = default;
};

// To a replica group's member, with a payload. Holder i sums shard i of a bucket's gradient.

/// Under ZeRO the gradient is this copy's shard of one tile, which the copies have summed already.
struct GradientReady {
  int bucket = 0;
  int holder = 0;
  int tile = 0;
};
struct Contribution {
  int bucket = 0;
  int from = 0;
  int holder = 0;
  int tile = 0;
};
struct Reduced {
  int bucket = 0;
  int from = 0;
  int holder = 0;
  int tile = 0;
};

// To a replica group's member, under ZeRO. Copy i sums and keeps shard i of each tile.

/// Elements of a bucket that travel together.
struct Tile {
  int bucket = 0;
  int index = 0;

  auto operator<=>(const Tile&) const = default;
};
/// From the member's own stage: a term of a tile's gradient. Every copy numbers its terms alike.
struct Term {
  int64_t number = 0;
  Tile tile;
  int holder = 0;
  bool last = false;   // of this step, for this tile and holder
  bool empty = false;  // it is zero, and has no payload
};
/// Comes with each Term: the shard that it, and the other copies' terms of that number, go into.
struct TermSum {
  int64_t number = 0;
};
struct TermShard {
  int64_t number = 0;
  int from = 0;  // a copy
  bool empty = false;
};
struct ShardAdded {
  int64_t number = 0;
};
/// From the member's own stage: its shard of a tile's weights, for the other copies to fetch.
struct Offer {
  Tile tile;
  int64_t version = 0;
};
/// The answer goes to the worker's inbox, under `number`.
struct Fetch {
  Tile tile;
  int64_t version = 0;
  int worker = 0;
  int64_t number = 0;
};

// To the supervisor.

struct Tally {
  double loss = 0;  // summed
  int64_t scored = 0;
  int64_t correct = 0;
  int64_t input_tokens = 0;
  int64_t next_token = -1;  // from the worker that chose one
};
/// A stage has carried out the order.
struct Done {
  int worker = 0;
  Tally tally;
  WorkerProfile profile;
};
struct ShardSquares {
  int bucket = 0;
  int slice = 0;  // its first sharer
  int shard = 0;
  double sum = 0;
};
/// A group's member has carried out the order.
struct GroupDone {
  std::vector<ShardSquares> squares;
};
/// A stage's part of the checkpoint is durable. It may come before or long after its Done.
struct Saved {
  int worker = 0;
  std::string receipt;
};
struct Published {};
struct Interrupt {};
struct Failure {
  bool bad_input = false;
  std::string text;
};

/// From the supervisor to every host: the job is over.
struct Stop {
  enum class Reason : uint8_t { Finished, Interrupted, BadInput, Failed };
  Reason reason = Reason::Finished;
  std::string text;
};

using Message = std::variant<Order, Carry, Handover, Awaited, GradientReady, Contribution, Reduced,
                             Term, TermSum, TermShard, ShardAdded, Offer, Fetch, Done, GroupDone,
                             Saved, Published, Interrupt, Failure, Stop>;

struct Envelope {
  Address to;
  Message message;
  Payload payload;
  double sent_at = 0;  // on the clock that all ranks share
};

}  // namespace actorpp::protocol
