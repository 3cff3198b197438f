#include "zero/parameter_gatherer.hpp"

namespace actorpp {
namespace {

at::Tensor place_of(const Segment& segment, const at::Tensor& buffer, Range unit) {
  return rows_of(buffer, {segment.range.first - unit.first, segment.range.count});
}

int64_t end_of_matrices(const BucketSpec& bucket) {
  const auto vector = std::ranges::find_if(
      bucket.parameters, [](const ParameterSpec& each) { return each.shape.size() < 2; });
  return vector == bucket.parameters.end() ? bucket.elements : vector->offset;
}

}  // namespace

RowBlocks row_blocks(const BucketState& state, const at::Tensor& rows, const RunUntil& run_until) {
  if (state.layout().row_units == 0) return {};
  return [&](const auto& visit) {
    const int64_t width = state.spec().parameters.front().shape.back();
    for (int unit = 0; unit < state.layout().row_units; ++unit) {
      run_until([&] { return rows.defined(); });
      visit(state.layout().units[unit].first / width, rows.view({-1, width}));
      run_until([&] { return !rows.defined(); });
    }
  };
}

void ParameterGatherer::attach(int layer, int bucket, BucketView& view) {
  const BucketState& state = buckets_.at(bucket);
  const ShardLayout& layout = state.layout();
  if (!layout.reshards_weights()) return;
  view.weights = views_
                     .try_emplace({layer, bucket}, state.spec().stored_elements(),
                                  state.readable_type(), memory_.device)
                     .first->second.flat();
  view.resharded = true;
  view.weight_blocks = row_blocks(state, rows_, run_until_);
}

void ParameterGatherer::run(const Unshard& unshard) {
  const BucketState& state = buckets_.at(unshard.unit.bucket);
  const ShardLayout& layout = state.layout();
  const Range range = layout.units[unshard.unit.index];
  Pending& pending = pending_.emplace_back();
  if (layout.reshards_weights()) {
    pending.buffer =
        memory_.make(MemoryTracker::Kind::Parameters, range.count, state.readable_type());
    // An upload has a stream of its own, so that it overlaps the layer before.
    if (layout.offload.parameters > 0 && !upload_stream_) {
      upload_stream_ = device_of(memory_.device).make_stream(Device::Priority::Transfer);
    }
    if (upload_stream_) {
      upload_stream_->await(stream_.record_event());
      upload_stream_->enter();
    }
    for (const Segment& segment : state.segments(unshard.unit.index)) {
      if (unshard.gathers && !segment.own) continue;
      copy_across(place_of(segment, pending.buffer, range), segment.readable);
    }
    if (upload_stream_) pending.uploaded = upload_stream_->record_event();
    stream_.enter();
  } else {
    pending.buffer = rows_of(state.whole(), range);
  }
  if (!unshard.gathers) return;
  const auto gather = [&](ProcessGroup* group, Range part) {
    if (part.count == 0) return;
    auto shards = split_rows(range.count, layout.size).transformed([part](Range shard) {
      const auto within = [&](int64_t at) {
        return std::clamp<int64_t>(at - part.first, 0, part.count);
      };
      return Range{within(shard.first), within(shard.first + shard.count) - within(shard.first)};
    });
    pending.gathers.push_back(group->start({.kind = CollectiveKind::AllGather,
                                            .input = rows_of(pending.buffer, part),
                                            .shards = std::move(shards),
                                            .in_place = true},
                                           pending.uploaded));
  };
  // A norm's gain near 1 would move only in steps of 6% in fp8, so vectors stay exact. So do frozen
  // weights that are gathered only once, and quantized ones.
  const auto& [exact, in_fp8] = groups_.of(state.spec());
  const bool rounds = in_fp8 != nullptr && state.spec().nf4_group == 0 &&
                      (state.spec().trainable || layout.zero == 3);
  const int64_t rounded = rounds ? overlap(range, {0, end_of_matrices(state.spec())}).count : 0;
  gather(in_fp8.get(), {0, rounded});
  gather(exact.get(), {rounded, range.count - rounded});
}

void ParameterGatherer::run(const WaitUnshard& wait) {
  Pending pending = std::move(pending_.front());
  pending_.pop_front();
  stream_.await(pending.uploaded);
  for (Work& gather : pending.gathers) gather.wait_all();

  const BucketState& state = buckets_.at(wait.unit.bucket);
  const ShardLayout& layout = state.layout();
  if (!layout.reshards_weights()) return;
  const Range range = layout.units[wait.unit.index];
  for (const Segment& segment : state.segments(wait.unit.index)) {
    if (!wait.refreshes || segment.own) continue;
    copy_across(segment.readable, place_of(segment, pending.buffer, range));
  }
  if (wait.unit.index < layout.row_units) {
    rows_ = std::move(pending.buffer);
  } else {
    views_.at({wait.layer, wait.unit.bucket}).open(std::move(pending.buffer), range.first);
  }
}

void ParameterGatherer::run(const Reshard& reshard) {
  if (reshard.unit.index < buckets_.at(reshard.unit.bucket).layout().row_units) {
    rows_.reset();
  } else {
    views_.at({reshard.layer, reshard.unit.bucket}).close();
  }
}

}  // namespace actorpp
