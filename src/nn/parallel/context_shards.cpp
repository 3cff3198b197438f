#include "nn/parallel/context_shards.hpp"

#include <algorithm>
#include <numeric>
#include "dsl/parallel.hpp"

namespace actorpp::nn {
namespace {

Chunk chunk_of(std::span<const int64_t> lengths, int index, int chunks, int64_t first_row) {
  Chunk chunk{.index = index, .rows = {.first = first_row}};
  for (const int64_t length : lengths) {
    const int64_t least = length / chunks;
    const int64_t longer = length % chunks;
    const int64_t count = least + (index < longer ? 1 : 0);
    chunk.segments.push_back(
        {std::ssize(chunk.segments), index * least + std::min<int64_t>(index, longer), count});
    chunk.rows.count += count;
  }
  return chunk;
}

}  // namespace

std::vector<Segment> context_rows(std::span<const int64_t> lengths, Topology::SequenceMode mode,
                                  int member, int members) {
  if (dsl::context_mode(mode) != Topology::SequenceMode::RingAttention) {
    return narrow(whole_samples(lengths),
                  split_range(std::reduce(lengths.begin(), lengths.end()), member, members));
  }
  std::vector<Segment> rows;
  for (const Chunk& chunk : zigzag(lengths, member, members)) {
    rows.insert(rows.end(), chunk.segments.begin(), chunk.segments.end());
  }
  return rows;
}

std::array<Chunk, 2> zigzag(std::span<const int64_t> lengths, int member, int members) {
  const int chunks = 2 * members;
  const Chunk early = chunk_of(lengths, member, chunks, 0);
  return {early, chunk_of(lengths, chunks - 1 - member, chunks, early.rows.count)};
}

std::vector<HeadRun> split_heads(int64_t heads, int64_t key_heads, int members) {
  const int64_t group = heads / key_heads;
  std::vector<HeadRun> runs;
  for (int member = 0; member < members; ++member) {
    for (Range left = split_range(heads, member, members); left.count > 0;) {
      const int64_t groups = left.first % group == 0 ? left.count / group : 0;
      const int64_t count =
          groups > 0 ? groups * group : std::min(left.count, group - left.first % group);
      runs.push_back(
          {member, {left.first, count}, {left.first / group, std::max<int64_t>(groups, 1)}});
      left = {left.first + count, left.count - count};
    }
  }
  return runs;
}

}  // namespace actorpp::nn
