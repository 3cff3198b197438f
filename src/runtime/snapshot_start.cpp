#include "runtime/snapshot_start.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <random>
#include <ranges>

#include "device/failure.hpp"
#include "optim/optimizer.hpp"
#include "runtime/recorded_run.hpp"
#include "store/run_folder.hpp"

namespace actorpp {
namespace {

using protocol::SnapshotPart;

constexpr int snapshot_format = 1;

/// A hash of all that must be the same for a run to go on from a snapshot.
std::string snapshot_identity(const Startup& startup) {
  const Assignment& assignment = startup.setup.assignment;
  const CheckpointState& state = startup.setup.supervision.checkpoint;
  RunningDigest digest;
  digest.add(fmt::format("{} {} {} {} {}", snapshot_format, training_settings(assignment.topology),
                         state.config_json, state.data_fingerprint, state.inputs.base_identity));
  // A snapshot's progress has the best evaluation and the loss scale, which these two restart.
  digest.add(fmt::format("{} {}", state.eval_fingerprint, assignment.topology.train.loss_scale));
  if (assignment.optimizer) {
    for (const std::string& name : assignment.optimizer->state) digest.add(name + " ");
  }
  return digest.result().xxh3;
}

/// On the first rank. Empty if this start neither takes snapshots nor may find any.
std::string settle_claim(const Startup& startup, bool keeps_old, const Notify& notify) {
  const Topology& topology = startup.topology();
  const std::string identity = snapshot_identity(startup);
  std::string claim = snapshot_claim(topology.output.dir);
  if (keeps_old && claim.starts_with(identity)) return claim;
  if (keeps_old && !claim.empty()) {
    notify("the snapshots in memory were taken with other settings, so they are freed");
  }
  disown_snapshots(topology.output.dir);
  return topology.checkpoint.snapshot_every > 0 ? claim_snapshots(topology.output.dir, identity)
                                                : "";
}

struct HostRole {
  bool is_first = false;           // of its host's ranks
  std::optional<int> backup_rank;  // in its own place on the next host
};

std::vector<HostRole> host_roles(const std::vector<std::string>& hosts) {
  std::map<std::string_view, std::vector<int>> ranks_of;
  for (int rank = 0; const std::string& host : hosts) ranks_of[host].push_back(rank++);
  std::vector<HostRole> roles(hosts.size());
  for (auto host = ranks_of.begin(); host != ranks_of.end(); ++host) {
    const auto next = std::next(host) == ranks_of.end() ? ranks_of.begin() : std::next(host);
    for (size_t place = 0; const int rank : host->second) {
      roles[rank].is_first = place == 0;
      if (next != host) roles[rank].backup_rank = next->second[place % next->second.size()];
      ++place;
    }
  }
  return roles;
}

/// From each rank's whole parts, those that it is to report of the newest whole snapshot between
/// the two steps, other than that of `unlogged_step`.
std::vector<std::vector<SnapshotPart>> newest_snapshot(
    const std::vector<std::vector<SnapshotPart>>& found, int64_t after_step, int64_t last_step,
    int64_t unlogged_step) {
  std::map<std::pair<int64_t, uint64_t>, std::map<SnapshotPart, int>> holders;  // by step and start
  for (int rank = 0; rank < std::ssize(found); ++rank) {
    for (const SnapshotPart& part : found[rank])
      holders[{part.step, part.start}].emplace(part, rank);
  }
  std::vector<std::vector<SnapshotPart>> chosen(found.size());
  for (const auto& [key, parts] : holders | std::views::reverse) {
    if (key.first <= after_step || key.first > last_step || key.first == unlogged_step) continue;
    if (std::ssize(parts) < parts.begin()->first.workers) continue;
    for (const auto& [part, rank] : parts) chosen[rank].push_back(part);
    break;
  }
  return chosen;
}

struct ResumedSnapshot {
  std::optional<SnapshotPart> part;
  std::vector<std::string> names;
  std::vector<std::vector<int64_t>> shapes;
};

auto fields(ResumedSnapshot& resumed) {
  return std::tie(resumed.part, resumed.names, resumed.shapes);
}

/// On the first rank: writes the index, and tells the supervisor where the run is.
ResumedSnapshot adopt_snapshot(Startup& startup,
                               const std::vector<std::vector<SnapshotPart>>& parts,
                               const std::vector<std::vector<std::string>>& records) {
  ResumedSnapshot resumed;
  protocol::Progress progress;
  std::vector<Receipt> receipts;
  Shapes shapes;
  for (int rank = 0; rank < std::ssize(records); ++rank) {
    for (const std::string& bytes : records[rank]) {
      const auto record = from_bytes<SnapshotRecord>(bytes);
      progress = record.progress;
      resumed.part = parts[rank].front();
      Receipt& receipt = receipts.emplace_back(parse_receipts({record.receipt}).front());
      receipt.location.rank = rank;
      shapes.insert(receipt.shapes.begin(), receipt.shapes.end());
    }
  }
  if (!resumed.part) return resumed;
  for (const auto& [name, shape] : shapes) {
    resumed.names.push_back(name);
    resumed.shapes.push_back(shape);
  }
  const Topology& topology = startup.topology();
  write_file_atomically(snapshot_index_file(topology.output.dir),
                        index_slices(snapshots_home(), receipts));

  protocol::Job& job = startup.setup.supervision.job;
  // The failure may have come before the best step's checkpoint was published.
  if (topology.checkpoint.keep_best &&
      !is_checkpoint(checkpoint_folder(topology.output.dir, progress.best.step))) {
    progress.best = job.start.best;
  }
  job.checkpoint_before_snapshot = std::exchange(job.start, progress).step;
  startup.allowed_changes.clear();  // the start that took the snapshot has logged them
  return resumed;
}

}  // namespace

void set_up_snapshots(const Session& session, Startup& startup, bool overwrite, bool finished) {
  if (!startup.has_folder()) return;
  const Topology& topology = startup.topology();
  const auto goes_on = [&] { return !overwrite && RecordedRun::is_started(topology.output.dir); };
  const std::string claim = session.from_first([&] {
    if (!finished) return settle_claim(startup, goes_on(), session.notify());
    disown_snapshots(topology.output.dir);
    return std::string();
  });
  const HostRole role =
      session.scatter(host_roles(session.gather(host_name() + snapshots_home().string())));
  if (role.is_first)
    failure_in(free_stale_snapshots);  // another run's folder must not stop this one
  if (claim.empty()) return;

  std::optional<SnapshotSetup>& setup = startup.setup.assignment.snapshots;
  const uint64_t start = session.from_first(
      [] { return uint64_t{std::random_device()()} << 32 | std::random_device()(); });
  std::vector<SnapshotPart> own;
  session.together([&] {
    setup = {SnapshotFolder(topology.output.dir, claim), start, session.rank(), role.backup_rank};
    if (role.is_first) own = setup->folder.parts();
  });
  if (!role.backup_rank && topology.checkpoint.snapshot_every > 0) {
    session.notify()("snapshots stay on this host alone, as the job has no other");
  }

  protocol::Job& job = startup.setup.supervision.job;
  const auto found = session.gather(own);
  std::vector<std::vector<SnapshotPart>> chosen;
  int64_t logged_step = 0;
  session.together([&] {
    if (!session.first()) return;
    if (goes_on()) logged_step = RecordedRun(topology.output.dir).last_step;
    // A snapshot may be whole before its step is logged, and metrics.jsonl must have no gap.
    chosen = newest_snapshot(found, job.start.step, topology.train.steps, logged_step + 1);
  });
  own = session.scatter(chosen);
  std::vector<std::string> own_records;
  session.together([&] {
    for (const SnapshotPart& part : own) own_records.push_back(setup->folder.record_of(part));
  });
  const auto records = session.gather(own_records);
  const ResumedSnapshot resumed = session.from_first([&] {
    ResumedSnapshot adopted = adopt_snapshot(startup, chosen, records);
    if (!adopted.part && logged_step > job.start.step) {
      session.notify()(
          fmt::format("these hosts have no whole snapshot after step {} in {}, so the run goes "
                      "back to that step",
                      job.start.step, snapshots_home().string()));
    }
    return adopted;
  });
  if (!resumed.part) return;
  setup->resumed = resumed.part;
  for (size_t index = 0; index < resumed.names.size(); ++index) {
    setup->resumed_shapes[resumed.names[index]] = resumed.shapes[index];
  }
  job.start.step = resumed.part->step;
  session.notify()(fmt::format("going on from the snapshot of step {}", job.start.step));
}

}  // namespace actorpp
