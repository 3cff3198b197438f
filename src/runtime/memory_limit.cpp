#include "runtime/memory_limit.hpp"

#include <fmt/format.h>

#include "base/text.hpp"
#include "device/device.hpp"
#include "plan/explain/describe.hpp"
#include "plan/resolve/devices.hpp"
#include "plan/resolve/offload.hpp"

namespace actorpp {
namespace {

constexpr int measured_steps = 2;  // the first one gathers and caches what later ones reuse

/// Samples with fewer tokens or logits than data.seq_len allows say nothing of those to come.
bool has_full_samples(const StepEvent& step, const Topology& topology, const ModelSpec& model) {
  return model.architecture && !model.encoder_decoder &&
         step.tokens >= topology.train.batch_size * model.sequences * (topology.data.seq_len - 1);
}

protocol::OffloadPolicy measured_offload(OffloadFitter fitter, double limit_bytes,
                                         const Startup& startup, Notify notify) {
  return [fitter = std::move(fitter), limit_bytes, topology = startup.topology(),
          &model = *startup.model, notify = std::move(notify),
          steps = int64_t{0}](const StepEvent& step) mutable -> std::optional<Topology::Offload> {
    if (++steps != measured_steps) return std::nullopt;
    const Topology::Offload before = topology.parallel.offload;
    // The rebalancer counts on the offload that the run started with.
    const bool rebalances = topology.supervisor.rebalance.value_or(false);
    fitter.correct(before, step.workers, !rebalances && has_full_samples(step, topology, model));
    const Topology::Offload after = fitter.fit(limit_bytes);
    const std::string needed = bytes_text(fitter.needed_bytes(after));
    if (fitter.needed_bytes(after) > limit_bytes) {
      notify(fmt::format(
          "warning: by the peak measured up to step {}, the fullest device needs {} of {}; "
          "`actorpp plan` looks for a layout that needs less",
          step.step, needed, bytes_text(limit_bytes)));
    }
    if (after == before) return std::nullopt;
    const std::string offload = describe_offload(after);
    notify(fmt::format("by the peak measured up to step {}, the run goes on with {}, and needs {}",
                       step.step, offload.empty() ? "no offload" : offload, needed));
    return after;
  };
}

}  // namespace

void apply_memory_limit(const Session& session, Startup& startup) {
  Topology::Parallel& parallel = startup.topology().parallel;
  if (!parallel.auto_offload && !parallel.memory_limit) return;
  const Layout& layout = startup.layout();
  const std::optional<OpenGpus>& gpus = startup.gpus;
  const std::optional<double> given = parallel.memory_limit;
  const double limit = std::min(given.value_or(HUGE_VAL),
                                gpus ? static_cast<double>(gpus->smallest_bytes) : HUGE_VAL);
  const WorkerParts parts(*startup.model, parallel);
  Assignment& assignment = startup.setup.assignment;
  std::optional<OffloadFitter> fitter;  // on the first rank
  parallel.offload = session.from_first([&] {
    fitter.emplace(startup.topology(), parts, layout,
                   gpus ? gpus->identities : assumed_devices(startup.topology(), layout),
                   assignment.training);
    // Inference keeps far fewer activations than the estimate has.
    if (assignment.training) fitter->require_fit(limit);
    return fitter->fit(limit);
  });
  // With nothing offloaded, only "auto" gives parallel.prefetch a meaning.
  if (parallel.zero < 3 && parallel.offload.parameters == 0) parallel.prefetch.reset();
  parallel.auto_offload = false;
  if (gpus) {
    const Device& own =
        device_of(at::Device(layout.devices[session.rank() * layout.workers_per_rank()]));
    const double share = std::min(
        1.0, static_cast<double>(gpus->memory_bytes) / static_cast<double>(own.memory_bytes()));
    assignment.tensor_limit_bytes = MemoryModel(startup.topology(), parts, /*accelerator=*/true)
                                        .tensor_room(layout, layout.stages(), limit * share);
  }
  if (!fitter) return;
  startup.setup.supervision.job.correct_offload =
      measured_offload(*fitter, limit, startup, session.notify());
}

}  // namespace actorpp
