#include "runtime/startup.hpp"

#include <fmt/format.h>

#include "data/batches.hpp"
#include "data/hub.hpp"
#include "modules/bind.hpp"
#include "plan/axes.hpp"
#include "plan/devices.hpp"
#include "plan/resolve.hpp"
#include "runtime/gpus.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;

std::optional<bool> agree_on_head(const Session& session, const fs::path& folder) {
  const std::string answer = session.from_first([&]() -> std::string {
    const std::optional<bool> separate = has_separate_head(folder);
    return separate ? fmt::to_string(*separate) : "";
  });
  return answer.empty() ? std::nullopt : std::optional(answer == "true");
}

void find_model(const Session& session, const Topology& topology, Startup& startup) {
  const bool pretrained = !topology.model.random_init;
  startup.model_folder = session.from_first([&] {
    // The config says whether the model can be divided, so its weights need not come first.
    if (pretrained && topology.parallel.tensor * topology.parallel.sequence > 1) {
      check_axes(topology,
                 describe_model(topology, fetch_model(topology, Fetch::Config, session.notify())));
    }
    return fetch_model(topology, pretrained ? Fetch::Everything : Fetch::Config, session.notify())
        .string();
  });
  const std::optional<bool> separate_head =
      pretrained ? agree_on_head(session, startup.model_folder) : std::nullopt;
  session.together([&] {
    startup.model = std::make_unique<const ModelSpec>(
        describe_model(topology, startup.model_folder, separate_head));
  });
}

void bind_own_model(const Session& session, const Topology& topology, Startup& startup) {
  const auto& [model, data] = *startup.own;
  std::string digest;
  session.together([&] {
    BoundModel bound = bind_model(model, topology, data);
    startup.model = std::make_unique<const ModelSpec>(std::move(bound.spec));
    startup.setup.assignment.layer_factory = std::move(bound.layer_factory);
    startup.own_weights = std::move(bound.initial_weights);
    digest = fmt::format("{} {} {}", bound.digest, data.train.size(), data.eval.size());
  });
  const std::string firsts = session.from_first([&] { return digest; });
  session.together([&] {
    if (digest == firsts) return;
    throw InputError(
        "the model's shapes or initial weights, or the data's size, differ from rank 0's; give "
        "every rank the same");
  });
}

}  // namespace

bool Startup::has_data(DataUse use) const {
  const Topology::Data& files = topology().data;
  if (use == DataUse::Eval) return own ? own->data.eval.size() > 0 : !files.eval.empty();
  return own ? own->data.train.size() > 0 : files.random || !files.train.empty();
}

Startup start_up(Session& session, Topology topology, std::optional<OwnModel> own) {
  const int ranks = session.ranks();
  // Before a download that may take an hour.
  session.together([&] { resolve_devices(topology, resolve_replicas(topology, ranks)); });
  const std::vector<GpuSeat> gpus = find_gpus(session, topology);

  Startup startup{.own = std::move(own)};
  (startup.own ? bind_own_model : find_model)(session, topology, startup);
  session.together([&] {
    Layout layout = resolve_layout(topology, *startup.model, ranks);
    if (!gpus.empty()) layout.devices = place_on_gpus(topology, layout, gpus);
    startup.setup.placement = std::make_shared<const Placement>(*startup.model, std::move(layout));
  });

  startup.share = share_host(session.transport());
  if (!gpus.empty())
    startup.share.memory_bytes = open_gpus(session, topology, *startup.setup.placement);
  topology.train.threads = topology.train.threads.value_or(
      std::max(1, static_cast<int>(startup.share.cores / startup.layout().workers_per_rank())));
  startup.topology() = std::move(topology);
  return startup;
}

std::shared_ptr<const Samples> open_data(const Session& session, const Startup& startup,
                                         DataUse use) {
  std::shared_ptr<const Samples> data;
  if (!startup.has_data(use)) return data;
  if (const auto& own = startup.own) {
    session.together([&] { data = bind_data(own->model, startup.topology(), own->data, use); });
    return data;
  }
  const std::string prepared = session.from_first([&] {
    return prepare_data(startup.topology(), use, *startup.model, startup.model_folder,
                        session.notify());
  });
  const Layout& layout = startup.layout();
  const int first_stage = layout.schedule.stage_of_piece.front();
  const int rank = session.transport().rank();
  const bool feeds = rank >= layout.rank_of(layout.worker(first_stage, 0)) &&
                     rank <= layout.rank_of(layout.worker(first_stage, layout.lanes() - 1));
  session.together([&] {
    if (feeds || session.first()) {
      data = std::make_shared<const Batches>(startup.topology(), use, *startup.model, prepared);
    }
  });
  return data;
}

}  // namespace actorpp
