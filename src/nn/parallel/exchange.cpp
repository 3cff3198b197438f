#include "nn/parallel/exchange.hpp"

#include <ATen/ops/cat.h>

namespace actorpp::nn {
namespace {

Work start_exchange(ProcessGroup& group, const at::Tensor& x, const Division& sent,
                    const Division& received) {
  const std::vector<at::Tensor> parts = x.split_with_sizes(sent.counts, sent.dimension);
  std::vector<ProcessGroup::Outgoing> sends;
  std::vector<ProcessGroup::Incoming> receives;
  for (int member = 0; member < group.size(); ++member) {
    sends.emplace_back(member, parts[member].contiguous());
    receives.emplace_back(member, parts[group.rank()].sizes().vec());
    receives.back().second[received.dimension] = received.counts[member];
  }
  return group.all_to_all(std::move(sends), receives, x.options());
}

}  // namespace

Variable exchange(Pass& pass, ProcessGroup& group, const Variable& x, const Division& sent,
                  const Division& received) {
  // Only the experts' exchanges overlap another microbatch.
  const bool overlaps = &group == pass.context().expert_group;
  Work work = start_exchange(group, x.value, sent, received);
  if (overlaps && pass.context().during_exchange) pass.context().during_exchange();
  Variable result = x.with(at::cat(work.wait_all(), received.dimension));
  if (!x.requires_grad()) return result;
  pass.tape().record(result, [&group, sent, received, overlaps, slot = x.slot](
                                 Tape& tape, const at::Tensor& gradient) {
    auto rest = [slot, dimension = sent.dimension,
                 back = start_exchange(group, gradient, received, sent)](Tape& later) mutable {
      later.accumulate(slot, at::cat(back.wait_all(), dimension));
    };
    overlaps ? tape.pause(std::move(rest)) : rest(tape);
  });
  return result;
}

}  // namespace actorpp::nn
