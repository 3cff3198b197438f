#include "plan/axes.hpp"

#include <fmt/format.h>

#include "dsl/parallel.hpp"
#include "plan/text.hpp"
#include "spec/parts.hpp"

namespace actorpp {

std::optional<Objection> object_to_axes(const Topology::Parallel& parallel,
                                        const ModelSpec& model) {
  if (auto obstacle = tensor_obstacle(model, parallel.tensor)) {
    return Objection{"parallel.tensor", std::move(*obstacle)};
  }
  if (parallel.sequence_mode == Topology::SequenceMode::None) return std::nullopt;
  if (!model.architecture) {
    return Objection{"parallel.sequence",
                     "only the built-in families can divide a sequence among workers; with your "
                     R"(own layers, use sequence = 1 and sequence_mode = "none")"};
  }
  if (model.encoder_decoder) {
    return Objection{
        "parallel.sequence_mode",
        fmt::format(R"("{}" is for decoder-only models, and {} has an encoder; use "none"{}, )"
                    "with parallel.tensor or pipeline.recompute to save activations",
                    dsl::mode_name(parallel.sequence_mode), model.family,
                    parallel.sequence > 1 ? " and sequence = 1" : "")};
  }
  return std::nullopt;
}

void check_axes(const Topology& topology, const ModelSpec& model) {
  if (const auto objection = object_to_axes(topology.parallel, model)) {
    topology.refuse(objection->key, objection->problem);
  }
}

Layout layout_frame(const Topology::Parallel& parallel, int ranks, int replicas) {
  return {.ranks = ranks,
          .replicas = replicas,
          .sequence = parallel.sequence,
          .tensor = parallel.tensor,
          .sequence_mode = parallel.sequence_mode,
          .zero = parallel.zero};
}

std::string axes_text(int stages, const Layout& frame) {
  std::string text = counted(stages, "stage") + " x " + counted(frame.replicas, "replica");
  if (frame.sequence > 1) text += fmt::format(" x {} sequence", frame.sequence);
  if (frame.tensor > 1) text += fmt::format(" x {} tensor", frame.tensor);
  return text;
}

std::string seat_text(const Layout& layout, int worker) {
  const Seat seat = layout.seat_of(worker);
  std::string text = fmt::format("stage {}, replica {}", seat.stage, seat.replica);
  if (layout.sequence > 1) text += fmt::format(", sequence {}", seat.sequence);
  if (layout.tensor > 1) text += fmt::format(", tensor {}", seat.tensor);
  return text;
}

}  // namespace actorpp
