#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include "spec/loss_chunks.hpp"
#include "spec/parts.hpp"
#include "tests/nn/whole_model.hpp"
#include "tests/ops/support.hpp"
#include "tests/spec/small_models.hpp"
#include "tests/support/thread_group.hpp"

namespace actorpp::testing {
namespace {

/// The losses of training and of evaluation, the correct tokens, and every gradient.
at::Tensor head_results(const ModelSpec& part, Context context) {
  WholeModel model(part, at::kDouble);
  const Values microbatch = model.microbatch({{0, 9, 7}, {1, 1, 1}, {2, 6, 11}});
  const double loss = model.train(microbatch, context);
  context.mode = Mode::Evaluate;
  const Values scores = model.forward(microbatch, context);
  return at::cat({at::tensor({loss, scores.at(value_names::loss).item<double>(),
                              scores.at(value_names::correct).item<double>()}),
                  model.take_gradients()});
}

TEST_CASE("the head in chunks gives what it gives whole") {
  using Sequence = Topology::SequenceMode;
  const std::pair<int, Sequence> groups[] = {
      {1, Sequence::None}, {2, Sequence::None}, {2, Sequence::SplitGather}, {2, Sequence::Ring}};
  for (const std::string& config : model_variants()) {
    for (const auto& group : groups) {
      const ModelSpec whole = describe(config);
      if (whole.encoder_decoder && group.second != Sequence::None) continue;
      CAPTURE(config);
      CAPTURE(static_cast<int>(group.second));
      const auto results = [&](int64_t chunk_rows) {
        return at::cat(ThreadGroup(group.first).run([&](ProcessGroup& members) {
          return head_results(tensor_part(whole, members.rank(), members.size()),
                              {.tensor_group = members.size() > 1 ? &members : nullptr,
                               .sequence_mode = group.second,
                               .chunk_logits = chunk_rows * whole.vocab_size / members.size()});
        }));
      };
      const at::Tensor expected = results(0);
      for (const int64_t rows : {1, 5, 100})
        CHECK(ops::testing::error(results(rows), expected) < 1e-12);
    }
  }
}

TEST_CASE("chunks of logits are within their limit, and about equal") {
  constexpr int64_t llama_3 = 128256;
  CHECK(loss_chunk_rows(2000, llama_3) == 2000);
  CHECK(loss_chunk_rows(16384, llama_3) == 2048);
  CHECK(loss_chunk_rows(2100, llama_3) == 1280);
  CHECK(loss_chunk_rows(10, 7, 30) == 4);
  CHECK(loss_chunk_rows(10, 100, 30) == 1);
}

}  // namespace
}  // namespace actorpp::testing
