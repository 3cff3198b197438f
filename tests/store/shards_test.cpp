#include "store/shards.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include "engine/loading.hpp"
#include "store/checkpoint.hpp"
#include "store/manifest.hpp"
#include "store/model_export.hpp"
#include "store/model_folder.hpp"
#include "store/slice_files.hpp"
#include "store/starting_weights.hpp"
#include "tests/store/small_model.hpp"
#include "tests/support/scratch.hpp"
#include "tests/support/tensor_test.hpp"

namespace actorpp::testing {
namespace {

/// One parameter among tensor workers, each of which shards its slice further.
struct Sharded {
  ParameterSpec whole;
  std::vector<ParameterSpec> parts;

  Sharded(ParameterSpec parameter, int dimension, const std::vector<std::vector<Range>>& runs)
      : whole(std::move(parameter)) {
    for (const std::vector<Range>& own : runs) {
      ParameterSpec& part = parts.emplace_back(whole);
      part.shard = Shard{whole.shape, {{dimension, own}}};
      part.shape[dimension] = 0;
      for (const Range& run : own) part.shape[dimension] += run.count;
    }
  }

  std::vector<TensorSlice> slices(const at::Tensor& values, int shards) const {
    std::vector<TensorSlice> slices;
    for (const ParameterSpec& part : parts) {
      std::vector<at::Tensor> runs;
      const auto& [dimension, own] = *part.shard->runs.begin();
      for (const Range& run : own) {
        runs.push_back(values.view(whole.shape).narrow(dimension, run.first, run.count));
      }
      const at::Tensor flat = at::cat(runs, dimension).flatten();
      for (int shard = 0; shard < shards; ++shard) {
        const Range range = split_range(flat.numel(), shard, shards);
        slices.push_back(
            {&part, weight_slot, range.first, flat.narrow(0, range.first, range.count)});
      }
    }
    return slices;
  }

  void check_loads(const TensorSource& source, const at::Tensor& values, int shards) const {
    for (TensorSlice slice : slices(values, shards)) {
      const at::Tensor expected = std::exchange(slice.values, slice.values.add(1));
      load_slice(source, slice);
      CHECK(slice.values.equal(expected));
    }
  }
};

const ParameterSpec fused{.name = "fused.weight", .shape = {7, 9}};
const Sharded by_columns(fused, 1, {{{0, 2}, {3, 2}, {6, 2}}, {{2, 1}, {5, 1}, {8, 1}}});
const Sharded by_rows(fused, 0, {{{0, 1}, {4, 2}}, {{1, 3}}, {{6, 1}}});

std::filesystem::path save(const Scratch& scratch, const std::vector<TensorSlice>& slices) {
  std::vector<std::string> receipts;
  for (const TensorSlice& slice : slices) {
    const auto part = static_cast<int>(receipts.size());
    receipts.push_back(write_checkpoint_part(scratch.path(), 1, part, {slice}));
  }
  publish_checkpoint(scratch.path(), {.step = 1}, receipts, {});
  return scratch.path() / "checkpoints/step-1";
}

TEST_CASE("of 4,096 parts, a rank checks one and opens only those that have its elements") {
  constexpr int ranks = 4096;
  const ParameterSpec wide{.name = "wide.weight", .shape = {ranks, 6}};
  const at::Tensor values = counting(wide);
  std::vector<TensorSlice> slices;
  slices.reserve(ranks);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    slices.push_back({&wide, weight_slot, 6 * rank, values.narrow(0, 6 * rank, 6)});
  }
  const Scratch scratch;
  const auto folder = save(scratch, slices);
  const Contents contents = read_manifest(folder).contents;
  for (const Digests& share : divide_files(contents.files, ranks)) REQUIRE(share.size() <= 2);

  // The readers are 3,072, so that each one's elements straddle two parts.
  for (int64_t rank = 0; rank < 3072; rank += 97) {
    int opened = 0;
    const auto saved = open_indexed_slices(folder / index_name, contents.shapes, [&](auto where) {
      ++opened;
      return folder / fmt::format("part-{:05}.safetensors", where.part);
    });
    const at::Tensor own = at::zeros({8});
    saved->read(wide, weight_slot, 8 * rank, own);
    CHECK(own.equal(values.narrow(0, 8 * rank, 8)));
    CHECK(opened == 2);
  }
}

TEST_CASE("slices of any shard are saved, loaded into any other, joined and exported") {
  const at::Tensor values = counting(fused, 1);
  for (const Sharded* from : {&by_columns, &by_rows}) {
    for (const int shards : {1, 4, 23}) {
      const Scratch scratch;
      const std::vector<TensorSlice> slices = from->slices(values, shards);
      const auto folder = save(scratch, slices);
      CHECK(read_manifest(folder).contents.version == (from == &by_columns ? 2 : 1));
      const auto saved = open_checkpoint(folder).tensors;
      by_columns.check_loads(*saved, values, 3);
      by_rows.check_loads(*saved, values, 5);

      const at::Tensor joined = at::zeros(values.sizes());
      for (const TensorSlice& slice : slices) scatter_into_whole(slice, joined);
      CHECK(joined.equal(values));

      const auto out = scratch.path() / "model";
      begin_export(out);
      std::vector<std::string> receipts(slices.size());
      for (int part = 0; part < std::ssize(slices); ++part) {
        receipts[part] = write_export_part(out, part, model_of({fused}), {slices[part]});
      }
      index_export(out, receipts);
      for (const int part : {0, 1}) join_export_part(out, part, 2, model_of({fused}));
      finish_export(out, model_of({fused}), {}, 1);
      CHECK(names_in(out) == Names{"actorpp_export.json", "config.json", "model.safetensors"});
      CHECK(read_whole(*open_model_folder(out, model_of({fused})), fused).equal(values));
    }
  }
}

TEST_CASE("a checkpoint that lacks any one rectangle is not published") {
  const std::vector<TensorSlice> slices = by_columns.slices(counting(fused), 4);
  for (int missing = 0; missing < std::ssize(slices); ++missing) {
    std::vector<TensorSlice> rest = slices;
    rest.erase(rest.begin() + missing);
    CHECK_THROWS_WITH_AS(save(Scratch(), rest), doctest::Contains("has a gap"), RunError);
  }
}

TEST_CASE("initial weights do not depend on tensor-parallel or ZeRO shards") {
  for (const auto kind : {Initializer::Kind::Normal, Initializer::Kind::Uniform}) {
    const ParameterSpec table{"table.weight", {300, 5000}, {kind, 0.5, 151}};
    const at::Tensor values = at::zeros({table.elements()});
    const ModelSpec model = model_of({table});
    const auto initial = starting_weights(model, {}, /*seed=*/0);
    load_slice(*initial, {&table, weight_slot, 0, values});
    CHECK(values.eq(0).sum().item<int64_t>() == 5000);
    Sharded(table, 0, {{{0, 151}}, {{151, 149}}}).check_loads(*initial, values, 7);
    Sharded(table, 1, {{{0, 11}}, {{11, 4989}}}).check_loads(*initial, values, 1);
  }
}

}  // namespace
}  // namespace actorpp::testing
