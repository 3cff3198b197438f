#pragma once

#include <ATen/ops/empty.h>

#include <algorithm>

#include "actors/directory.hpp"
#include "actors/job_setup.hpp"
#include "base/overloaded.hpp"

namespace actorpp::actors {

/// Copies parts of snapshots between hosts. The receiver asks for one run of bytes at a time, which
/// bounds the memory on both sides. Spawn it detached: it writes files.
class SnapshotActor final : public caf::event_based_actor {
 public:
  SnapshotActor(caf::actor_config& config, const JobSetup* setup, const Directory* directory)
      : caf::event_based_actor(config),
        folder_(&setup->assignment.snapshots->folder),
        directory_(directory) {}

  caf::behavior make_behavior() override {
    return {[this](protocol::Envelope& envelope) {
      directory_->guard("copying a snapshot", [&] {
        std::visit(
            Overloaded{[&](const protocol::CopySnapshot& copy) { begin(copy); },
                       [&](const protocol::SnapshotRequest& request) { serve(request); },
                       [&](const protocol::SnapshotBytes& run) { store(run, envelope.payload); },
                       [](const auto&) { throw std::logic_error("not a snapshot's message"); }},
            envelope.message);
      });
    }};
  }

 private:
  static constexpr int64_t run_bytes = 16 << 20;

  void begin(const protocol::CopySnapshot& copy) const {
    // Hosts of different names may share the folder, as containers can.
    if (!copy.reader && folder_->has(copy.part)) {
      return directory_->post({{protocol::Role::Supervisor}, protocol::Snapshotted{}});
    }
    if (!copy.reader) folder_->make_room(copy.part, copy.kept_step);
    directory_->post({{protocol::Role::Snapshots, copy.from}, protocol::SnapshotRequest{copy}});
  }

  void serve(const protocol::SnapshotRequest& request) const {
    const InputFile file(folder_->file_of(request.copy.part));
    const int64_t left = file.size() - request.offset;
    const at::Tensor bytes = at::empty({std::min(left, run_bytes)}, at::kByte);
    file.read(request.offset, bytes.data_ptr(), bytes.numel());
    const std::string record = left <= run_bytes ? folder_->record_of(request.copy.part) : "";
    directory_->post({{protocol::Role::Snapshots, request.copy.to},
                      protocol::SnapshotBytes{request, record},
                      to_payload(bytes, nullptr)});
  }

  void store(const protocol::SnapshotBytes& run, const protocol::Payload& payload) const {
    const protocol::CopySnapshot& copy = run.request.copy;
    const at::Tensor bytes = tensors_of(payload).values.begin()->tensor;
    int64_t end = 0;
    folder_->write(copy.part, [&](const std::filesystem::path& path) {
      OutputFile file(path, OutputFile::Medium::Memory, run.request.offset);
      file.write(bytes.const_data_ptr(), bytes.numel());
      end = file.finish().bytes;
    });
    if (run.record.empty()) {
      return directory_->post(
          {{protocol::Role::Snapshots, copy.from}, protocol::SnapshotRequest{copy, end}});
    }
    folder_->publish(copy.part, end, run.record);
    if (copy.reader)
      return directory_->post({{protocol::Role::Inbox, *copy.reader}, protocol::snapshot_copied});
    directory_->post({{protocol::Role::Supervisor}, protocol::Snapshotted{}});
  }

  const SnapshotFolder* folder_;
  const Directory* directory_;
};

}  // namespace actorpp::actors
