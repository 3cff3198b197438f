#include "nn/parallel/exchange.hpp"

#include <ATen/ops/cat.h>

#include "nn/functions.hpp"

namespace actorpp::nn {
namespace {

at::Tensor exchange_parts(ProcessGroup& group, const at::Tensor& x, const Division& sent,
                          const Division& received) {
  const std::vector<at::Tensor> parts = x.split_with_sizes(sent.counts, sent.dimension);
  std::vector<ProcessGroup::Outgoing> sends;
  std::vector<ProcessGroup::Incoming> receives;
  for (int member = 0; member < group.size(); ++member) {
    sends.emplace_back(member, parts[member].contiguous());
    receives.emplace_back(member, parts[group.rank()].sizes().vec());
    receives.back().second[received.dimension] = received.counts[member];
  }
  return at::cat(group.all_to_all(std::move(sends), receives, x.options()).wait_all(),
                 received.dimension);
}

}  // namespace

Variable exchange(Pass& pass, ProcessGroup& group, const Variable& x, const Division& sent,
                  const Division& received) {
  return record_function(pass, x, exchange_parts(group, x.value, sent, received),
                         [&group, sent, received](const at::Tensor& gradient) {
                           return exchange_parts(group, gradient, received, sent);
                         });
}

}  // namespace actorpp::nn
