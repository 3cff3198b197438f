#include "plan/resolve/axes.hpp"

#include <fmt/format.h>

#include "base/text.hpp"
#include "dsl/parallel.hpp"
#include "spec/parts.hpp"

namespace actorpp {

std::optional<Objection> object_to_axes(const Topology::Parallel& parallel,
                                        const ModelSpec& model) {
  if (auto obstacle = tensor_obstacle(model, parallel.tensor)) {
    return Objection{"parallel.tensor", std::move(*obstacle)};
  }
  if (parallel.expert > 1 && model.experts == 0) {
    return Objection{
        "parallel.expert",
        fmt::format("{} workers would divide the experts, and this model has none; use 1",
                    parallel.expert)};
  }
  if (model.experts % parallel.expert != 0) {
    return Objection{
        "parallel.expert",
        fmt::format("{} does not divide the model's {} experts; use a number that does",
                    parallel.expert, model.experts)};
  }
  if (parallel.sequence_mode == Topology::SequenceMode::None) return std::nullopt;
  if (!model.architecture) {
    return Objection{"parallel.sequence",
                     "only the built-in families can divide a sequence among workers; with other "
                     R"(layers, use sequence = 1 and sequence_mode = "none")"};
  }
  if (model.encoder_decoder) {
    return Objection{
        "parallel.sequence_mode",
        fmt::format(R"("{}" is for decoder-only models, and {} has an encoder; use "none"{}, )"
                    "with parallel.tensor or pipeline.recompute to save activations",
                    dsl::mode_name(parallel.sequence_mode), model.family,
                    parallel.sequence > 1 ? " and sequence = 1" : "")};
  }
  if (dsl::context_mode(parallel.sequence_mode) == Topology::SequenceMode::RingAttention &&
      !model.ring_obstacle.empty()) {
    return Objection{"parallel.sequence_mode",
                     fmt::format(R"("ring_attn" cannot serve this model's {}; use "all_to_all")",
                                 model.ring_obstacle)};
  }
  return std::nullopt;
}

void check_axes(const Topology& topology, const ModelSpec& model) {
  if (const auto objection = object_to_axes(topology.parallel, model)) {
    topology.refuse(objection->key, objection->problem);
  }
}

std::string axes_text(int stages, const Layout& frame) {
  std::string text = counted(stages, "stage") + " x " + counted(frame.replicas, "replica");
  if (frame.expert > 1) text += fmt::format(" (expert {})", frame.expert);
  if (frame.context > 1) text += fmt::format(" x {} sequence", frame.context);
  if (frame.tensor > 1) text += fmt::format(" x {} tensor", frame.tensor);
  return text;
}

std::string coordinate_text(const Layout& layout, int worker) {
  const auto index = [&](Axes axes) { return layout.index(worker, axes); };
  std::string text =
      fmt::format("stage {}, replica {}", index(Axis::Pipeline), index(replica_axes));
  if (layout.context > 1) text += fmt::format(", sequence {}", index(Axis::Context));
  if (layout.tensor > 1) text += fmt::format(", tensor {}", index(Axis::Tensor));
  return text;
}

}  // namespace actorpp
