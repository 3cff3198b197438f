#include "comm/process_group.hpp"

#include <ATen/ops/cat.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <deque>
#include <memory>

namespace actorpp {
namespace {

// Below this, a second round's latency costs more than its bandwidth saves.
constexpr size_t one_round_bytes = size_t{32} << 10;

std::vector<int64_t> sizes_with_rows(const at::Tensor& tensor, int64_t rows) {
  std::vector<int64_t> sizes = tensor.sizes().vec();
  sizes.front() = rows;
  return sizes;
}

}  // namespace

Work ProcessGroup::all_reduce(const at::Tensor& input, const at::Tensor& addend) {
  Work flat = start({.kind = CollectiveKind::AllReduce,
                     .input = input.flatten(),
                     .shards = split_rows(input.numel(), size_),
                     .addend = addend.defined() ? std::optional(addend.flatten()) : std::nullopt},
                    nullptr);
  return Work([flat = std::move(flat), sizes = input.sizes().vec()]() mutable {
    return std::vector{flat.wait().view(sizes)};
  });
}

Work ProcessGroup::reduce_scatter(const at::Tensor& input, ComputedList<Range> shards,
                                  const at::Tensor& addend) {
  return start({CollectiveKind::ReduceScatter, input, std::move(shards), false, ReduceOp::Sum,
                addend.defined() ? std::optional(addend) : std::nullopt},
               nullptr);
}

Work ProcessGroup::all_gather(const at::Tensor& input, ComputedList<Range> shards) {
  return start({CollectiveKind::AllGather, input.contiguous(), std::move(shards)}, nullptr);
}

Work ProcessGroup::all_to_all(std::vector<Outgoing> sends, const std::vector<Incoming>& receives,
                              const at::TensorOptions& options) {
  const auto is_own = [this](const auto& transfer) { return transfer.first == rank_; };
  std::deque<at::Tensor> own;
  for (const Outgoing& send : sends) {
    if (is_own(send)) own.push_back(send.second);
  }
  std::vector<Incoming> remote = receives;
  std::erase_if(sends, is_own);
  std::erase_if(remote, is_own);
  Work work = exchange(std::move(sends), std::move(remote), options);
  if (own.empty()) return work;
  return Work([work = std::move(work), own = std::move(own), receives, is_own]() mutable {
    std::vector<at::Tensor> arrived = work.wait_all();
    for (size_t index = 0; index < receives.size(); ++index) {
      if (!is_own(receives[index])) continue;
      arrived.insert(arrived.begin() + static_cast<ptrdiff_t>(index), std::move(own.front()));
      own.pop_front();
    }
    return arrived;
  });
}

Work ProcessGroup::send_receive(const at::Tensor& input, int to, int from, int64_t rows) {
  return all_to_all({{to, input}}, {{from, sizes_with_rows(input, rows)}}, input.options());
}

Work ProcessGroup::start(TensorCall call, const DeviceEventPtr& /*ready*/) {
  if (call.kind == CollectiveKind::AllReduce && !call.in_place &&
      (size_ == 2 || call.input.nbytes() <= one_round_bytes)) {
    call.kind = CollectiveKind::ReduceScatter;  // in which every member sums everything
    call.shards =
        call.shards.transformed([all = Range{0, call.input.size(0)}](Range) { return all; });
  }
  const auto ordered =
      std::make_shared<protocol::OrderedCollective<TensorOps>>(std::move(call), rank_);
  const auto start_round = [this, ordered] {
    const at::Tensor& input = ordered->call().input;
    std::vector<Outgoing> sends;
    std::vector<Incoming> receives;
    for (const protocol::Route& route : ordered->round().sends) {
      sends.emplace_back(route.member, ordered->outgoing(route).contiguous());
    }
    // From the next member on, so that not all send to the same one at once.
    std::ranges::rotate(sends, std::ranges::upper_bound(sends, rank_, {}, &Outgoing::first));
    for (const protocol::Route& route : ordered->round().receives) {
      receives.emplace_back(route.member, sizes_with_rows(input, ordered->incoming_rows(route)));
    }
    return exchange(std::move(sends), std::move(receives), input.options());
  };
  return Work([ordered, start_round, first = start_round()]() mutable {
    ordered->take(first.wait_all());
    while (!ordered->done()) ordered->take(start_round().wait_all());
    return std::vector{ordered->result()};
  });
}

at::Tensor TensorOps::sum(const std::vector<Tensor>& addends) {
  const at::ScalarType type = addends.front().scalar_type();
  // ATen adds two 16-bit numbers in fp32 by itself.
  const bool widens = at::isReducedFloatingType(type) && addends.size() > 2;
  const Tensor total =
      widens ? addends[0].to(at::kFloat).add_(addends[1]) : addends[0].add(addends[1]);
  for (size_t index = 2; index < addends.size(); ++index) total.add_(addends[index]);
  return total.to(type);
}

void TensorOps::accumulate(const Tensor& into, const Tensor& other, ReduceOp op) {
  op == ReduceOp::Max ? into.clamp_min_(other) : into.add_(other);
}

at::Tensor TensorOps::concatenate(const std::vector<Tensor>& parts) { return at::cat(parts); }

NativeCall::NativeCall(TensorCall collective, int rank) : call(std::move(collective)) {
  const at::Tensor& input = call.input = call.input.contiguous();
  const int64_t width = c10::multiply_integers(input.sizes().slice(1));
  element_shards = call.shards.transformed(
      [width](Range rows) { return Range{rows.first * width, rows.count * width}; });
  const Range own = call.shards[rank];
  const bool scatters = call.kind == CollectiveKind::ReduceScatter;
  if (call.in_place && !call.addend) {
    output = scatters ? rows_of(input, own) : input;
    return;
  }
  const int64_t all_rows = call.shards.back().first + call.shards.back().count;
  output = input.new_empty(sizes_with_rows(input, scatters ? own.count : all_rows));
  if (call.kind == CollectiveKind::AllGather) rows_of(output, own).copy_(input);
}

std::vector<at::Tensor> NativeCall::finish() const {
  if (call.addend) call.in_place ? call.addend->add_(output) : output.add_(*call.addend);
  return {output};
}

}  // namespace actorpp
