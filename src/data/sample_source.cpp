#include "data/sample_source.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "data/cache.hpp"

namespace actorpp::data {
namespace {

/// Records are packed this many at a time, which bounds the memory and wastes one pack at most.
constexpr int64_t packing_window = 1 << 16;

/// a * b / c, rounded down or up, where the product may overflow.
int64_t scaled(int64_t a, int64_t b, int64_t c, bool up = false) {
  __extension__ using Wide = __int128;
  return static_cast<int64_t>((Wide{a} * b + (up ? c - 1 : 0)) / c);
}

/// Best fit, longest first. The packs and their records are in the order of the lengths' places.
std::vector<std::vector<int64_t>> best_fit_decreasing(const std::vector<int64_t>& lengths,
                                                      int64_t capacity) {
  std::vector<int64_t> order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t index) { return lengths[index]; });
  std::vector<std::vector<int64_t>> packs;
  std::multimap<int64_t, size_t> by_room;
  for (const int64_t index : order) {
    auto fit = by_room.lower_bound(lengths[index]);
    if (fit == by_room.end()) {
      fit = by_room.emplace(capacity, packs.size());
      packs.emplace_back();
    }
    auto node = by_room.extract(fit);
    packs[node.mapped()].push_back(index);
    node.key() -= lengths[index];
    by_room.insert(std::move(node));
  }
  for (std::vector<int64_t>& pack : packs) std::ranges::sort(pack);
  std::ranges::sort(packs);
  return packs;
}

}  // namespace

SampleSource::SampleSource(const PreparedSource& prepared, const Topology::Data& settings,
                           DataUse use, int width)
    : corpus_(prepared.parts, settings.seq_len),
      width_(width),
      all_records_(corpus_.samples() / width),
      holds_out_(use == DataUse::Eval && settings.eval_fraction > 0),
      pack_contents_(prepared.packs.contents) {
  if (settings.eval_fraction > 0 && all_records_ > 1) {
    held_out_ = std::clamp<int64_t>(
        std::llround(settings.eval_fraction * static_cast<double>(all_records_)), 1,
        all_records_ - 1);
  }
  if (prepared.packs.file.empty()) return;
  check_visible(prepared.packs);
  packs_ = std::make_shared<const InputFile>(prepared.packs.file);
}

uint64_t SampleSource::fingerprint() const {
  if (held_out_ == 0 && width_ == 1 && !packs_) return corpus_.fingerprint();
  RunningDigest hash;
  hash.add(fmt::format("{} {} {} {} {}", corpus_.fingerprint(), held_out_, holds_out_, width_,
                       pack_contents_.hash));
  return hash.value();
}

// The records that are held out lie evenly through the files, so no seed and no list is needed.
int64_t SampleSource::first_sequence(int64_t record) const {
  if (holds_out_) return (scaled(record + 1, all_records_, held_out_, /*up=*/true) - 1) * width_;
  return scaled(record, all_records_, records()) * width_;
}

void SampleSource::add_sequences(int64_t sample, std::vector<int64_t>& numbers) const {
  std::vector<int64_t> own = {sample};
  if (packs_) {
    constexpr int64_t bytes = sizeof(int64_t);
    const auto [first, end] =
        packs_->read<std::array<int64_t, 2>>(pack_contents_.index_offset + sample * bytes);
    own.resize((end - first) / bytes);
    packs_->read(first, own.data(), end - first);
  }
  for (const int64_t record : own) {
    for (int side = 0; side < width_; ++side) numbers.push_back(first_sequence(record) + side);
  }
}

Part SampleSource::pack(int64_t seq_len) const {
  RunningDigest key;
  key.add(fmt::format("packs {} {}", fingerprint(), seq_len));
  return cached_part(key.value(), [&](Draft& draft) {
    Draft starts(draft.destination());
    Contents contents{.hash = key.value()};
    const auto mark = [&] {
      const int64_t start = draft.size();
      starts.append(bytes_of(&start));
    };
    for (int64_t first = 0; first < records(); first += packing_window) {
      std::vector<int64_t> lengths(std::min(packing_window, records() - first));
      for (int64_t index = 0; index < std::ssize(lengths) * width_; ++index) {
        lengths[index / width_] +=
            corpus_.length(first_sequence(first + index / width_) + index % width_);
      }
      for (std::vector<int64_t>& pack : best_fit_decreasing(lengths, seq_len * width_)) {
        for (int64_t& record : pack) record += first;
        mark();
        draft.append(bytes_of(pack.data(), pack.size()));
        ++contents.count;
      }
    }
    mark();
    contents.index_offset = draft.size();
    draft.append(starts);
    return contents;
  });
}

}  // namespace actorpp::data
