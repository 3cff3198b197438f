#include "runtime/overwrite.hpp"

#include <fmt/format.h>

#include <limits>
#include <vector>

#include "data/hub.hpp"
#include "report/files.hpp"
#include "runtime/recorded_run.hpp"
#include "store/checkpoint.hpp"
#include "store/export_record.hpp"
#include "store/files.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;

bool lies_within(const fs::path& path, const fs::path& folder) {
  const fs::path way = fs::weakly_canonical(path).lexically_relative(fs::weakly_canonical(folder));
  return !way.empty() && *way.begin() != "..";
}

template <class IsOurs>
void remove_files(const fs::path& folder, const IsOurs& is_ours) {
  std::error_code absent;
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(folder, absent), {})) {
    if (is_ours(file)) fs::remove(file);
  }
}

}  // namespace

void require_safe_folder(const Topology& topology, bool overwrite) {
  const fs::path& folder = topology.output.dir;
  const RecordedRun run(folder);
  // The files below may be the user's own, unless the folder shows other signs of a run.
  const bool is_run = run.topology || run.last_step > 0 || has_checkpoint(folder);
  for (const char* name : {resolved_file, report::page_file, report::profile_file}) {
    if (is_run || !fs::exists(folder / name)) continue;
    topology.refuse("output.dir",
                    fmt::format("no run wrote {}, and this one would replace it; move it, or name "
                                "a new folder",
                                (folder / name).string()));
  }
  if (const fs::path file = folder / report::operators_file;
      topology.output.profile && is_foreign_file(file, report::operators_signature)) {
    topology.refuse(
        "output.profile",
        fmt::format("no run wrote {}, and this one would replace it; move it", file.string()));
  }
  if (const fs::path best = best_link(folder);
      topology.checkpoint.keep_best && fs::exists(best) && !fs::is_symlink(best)) {
    topology.refuse("checkpoint.keep_best",
                    fmt::format("{} is not a link, perhaps as a copy of the run followed it; "
                                "rename or delete it",
                                best.string()));
  }
  if (!overwrite) return;
  for (const auto& [key, input] :
       {std::pair{"model.source", topology.model.source},
        {"data.tokenizer", topology.data.tokenizer},
        {"model.lora.source", topology.model.lora.value_or(Topology::Lora()).source}}) {
    if (input.empty() || is_hub_name(input)) continue;
    if (!lies_within(input, run.model_folder) && !lies_within(input, folder / "checkpoints"))
      continue;
    topology.refuse(key, fmt::format("{} is part of the run that would be overwritten; copy it "
                                     "out, or set output.dir to a new folder",
                                     input));
  }
}

void remove_run(const fs::path& run_dir, const Notify& notify) {
  if (!RecordedRun::is_started(run_dir)) return;
  link_best_checkpoint(run_dir, 0);
  retire_checkpoints(run_dir, std::numeric_limits<int64_t>::max(), /*keep=*/0, notify);
  remove_export(run_dir / "model");
  for (const char* name : {report::metrics_file, report::profile_file, report::page_file}) {
    fs::remove(run_dir / name);
  }
  remove_files(run_dir, [](const fs::path& file) {
    const std::string name = file.filename();
    if (name == report::operators_file) return !is_foreign_file(file, report::operators_signature);
    return (name == report::trace_file || name.starts_with("trace-before-step-")) &&
           !is_foreign_file(file, report::trace_signature);
  });
  remove_files(run_dir / report::tensorboard_folder,
               [](const fs::path& file) { return file.extension() == report::events_extension; });
}

}  // namespace actorpp
