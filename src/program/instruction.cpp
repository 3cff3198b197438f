#include "program/instruction.hpp"

#include <fmt/format.h>

#include "base/overloaded.hpp"

namespace actorpp {

std::string describe(const Instruction& instruction) {
  const auto transfer = [](const char* doing, const char* way, const auto& each) {
    return fmt::format("{} the {} of microbatch {} {} stage {}", doing,
                       each.input.backward ? "gradients" : "activations", each.input.microbatch,
                       way, each.stage);
  };
  const auto of_bucket = [](const char* doing, int bucket) {
    return fmt::format("{} bucket {}", doing, bucket);
  };
  const auto of_layer = [](const char* doing, int layer) {
    return fmt::format("{} of layer {}", doing, layer);
  };
  return std::visit<std::string>(
      Overloaded{
          [](const Begin&) { return "its first instruction"; },
          [](const Compute& compute) {
            return fmt::format("the {} of microbatch {}",
                               compute.action.kind == ActionKind::Forward ? "forward" : "backward",
                               compute.action.microbatch);
          },
          [&](const Send& send) { return transfer("sending", "to", send); },
          [&](const Receive& receive) { return transfer("receiving", "from", receive); },
          [&](const Unshard& each) { return of_bucket("unsharding", each.unit.bucket); },
          [&](const WaitUnshard& each) { return of_layer("unsharding the weights", each.layer); },
          [&](const Reshard& each) { return of_layer("resharding the weights", each.layer); },
          [&](const AllocateGradient& each) { return of_layer("zeroing a gradient", each.layer); },
          [&](const ReduceGradient& each) { return of_layer("reducing a gradient", each.layer); },
          [](const WaitReduce&) { return "reducing gradients"; },
          [&](const SumUses& each) { return of_bucket("summing the uses of", each.bucket); },
          [](const GradientNorm&) { return "the gradient norm"; },
          [](const OptimizerStep&) { return "the optimizer step"; },
          [&](const SendBucket& each) { return of_bucket("sending", each.bucket); },
          [&](const ReceiveBucket& each) { return of_bucket("receiving", each.bucket); },
          [](const Overlapped& pair) {
            return fmt::format("the forward of microbatch {} beside the backward of microbatch {}",
                               pair.forward.action.microbatch, pair.backward.action.microbatch);
          },
          [](const Validate&) { return "waiting for the last step's gradient norm"; },
          [](const Finish&) { return "its last instruction"; }},
      instruction);
}

}  // namespace actorpp
