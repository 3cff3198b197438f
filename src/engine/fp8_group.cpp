#include "engine/fp8_group.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>

#include "engine/fp8_transfer.hpp"

namespace actorpp {
namespace {

constexpr int64_t packed_width = fp8_collective_block + 1;

int64_t blocks_in(int64_t elements) {
  return (elements + fp8_collective_block - 1) / fp8_collective_block;
}

/// Bytes [blocks, packed_width]: a block's values, and then its scale.
at::Tensor pack_blocks(const at::Tensor& x) {
  const int64_t blocks = blocks_in(x.numel());
  if (blocks == 0) return at::empty({0, packed_width}, x.options().dtype(at::kByte));
  const int64_t padding = blocks * fp8_collective_block - x.numel();
  const at::Tensor flat = padding > 0 ? at::constant_pad_nd(x.flatten(), {0, padding}) : x;
  const Fp8Rows rows = quantize_rows(flat.reshape({blocks, -1}), at::kFloat8_e4m3fn);
  return at::cat({rows.values.view(at::kByte), rows.exponents}, 1);
}

at::Tensor unpack_blocks(const at::Tensor& packed, at::IntArrayRef sizes,
                         const at::TensorOptions& options) {
  if (packed.numel() == 0) return at::empty(sizes, options);
  const Fp8Rows rows{packed.narrow(1, 0, fp8_collective_block).view(at::kFloat8_e4m3fn),
                     packed.narrow(1, fp8_collective_block, 1)};
  return dequantize_rows(rows, options.dtype().toScalarType())
      .flatten()
      .narrow(0, 0, c10::multiply_integers(sizes))
      .view(sizes);
}

class Fp8Group final : public ProcessGroup {
 public:
  Fp8Group(ProcessGroup& inner, Stream& stream)
      : ProcessGroup(inner.rank(), inner.size()), inner_(inner), stream_(stream) {}

  Work start(TensorCall call, const DeviceEventPtr& ready) override {
    if (call.input.scalar_type() == at::kDouble) return inner_.start(std::move(call), ready);
    if (call.kind == CollectiveKind::AllGather) return gather(call, ready);
    if (call.kind == CollectiveKind::ReduceScatter)
      return ProcessGroup::start(std::move(call), ready);
    // Every member must get the same sum, so each shard has one member that sums and rounds it.
    Work scatter = reduce_scatter(call.input, call.shards);
    return Work([this, call = std::move(call), scatter = std::move(scatter)]() mutable {
      const at::Tensor sum = all_gather(scatter.wait(), call.shards).wait();
      return std::vector{call.addend ? sum.add_(*call.addend) : sum};
    });
  }

 private:
  // In place, the own shard may be the master weights, so it stays exact.
  Work gather(const TensorCall& call, const DeviceEventPtr& ready) {
    stream_.await(ready);
    const at::Tensor& input = call.input;
    const int64_t width = c10::multiply_integers(input.sizes().slice(1));
    std::vector<Range> blocks;
    int64_t total = 0;
    for (const Range& shard : call.shards) {
      total += blocks.emplace_back(total, blocks_in(shard.count * width)).count;
    }
    TensorCall packed{CollectiveKind::AllGather,
                      pack_blocks(call.in_place ? rows_of(input, call.shards[rank()]) : input),
                      blocks, call.in_place};
    if (call.in_place) {
      const at::Tensor own =
          std::exchange(packed.input, packed.input.new_empty({total, packed_width}));
      rows_of(packed.input, blocks[rank()]).copy_(own);
    }
    Work work = inner_.start(packed, nullptr);
    return Work([this, call, packed, work = std::move(work)]() mutable {
      const std::vector<at::Tensor> results = work.wait_all();
      const at::Tensor& all = call.in_place ? packed.input : results.front();
      std::vector<at::Tensor> shards;
      std::vector<int64_t> sizes = call.input.sizes().vec();
      for (int member = 0; member < size(); ++member) {
        if (call.in_place && member == rank()) continue;
        sizes.front() = call.shards[member].count;
        at::Tensor shard =
            unpack_blocks(rows_of(all, packed.shards[member]), sizes, call.input.options());
        if (call.in_place) {
          rows_of(call.input, call.shards[member]).copy_(shard);
        } else {
          shards.push_back(std::move(shard));
        }
      }
      return call.in_place ? shards : std::vector{at::cat(shards)};
    });
  }

  Work exchange(std::vector<Outgoing> sends, std::vector<Incoming> receives,
                const at::TensorOptions& options) override {
    if (!at::isFloatingType(options.dtype().toScalarType())) {
      return inner_.all_to_all(std::move(sends), receives, options);
    }
    for (auto& [member, tensor] : sends) tensor = pack_blocks(tensor);
    std::vector<Incoming> packed;
    packed.reserve(receives.size());
    for (const auto& [member, sizes] : receives) {
      packed.push_back({member, {blocks_in(c10::multiply_integers(sizes)), packed_width}});
    }
    Work work = inner_.all_to_all(std::move(sends), packed, options.dtype(at::kByte));
    return Work([work = std::move(work), receives = std::move(receives), options]() mutable {
      std::vector<at::Tensor> arrived = work.wait_all();
      for (size_t index = 0; index < arrived.size(); ++index) {
        arrived[index] = unpack_blocks(arrived[index], receives[index].second, options);
      }
      return arrived;
    });
  }

  ProcessGroup& inner_;
  Stream& stream_;
};

}  // namespace

std::unique_ptr<ProcessGroup> make_fp8_group(ProcessGroup& inner, Stream& stream) {
  return std::make_unique<Fp8Group>(inner, stream);
}

}  // namespace actorpp
