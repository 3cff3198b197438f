#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>

#include "tests/runtime/tiny.hpp"
#include "tests/support/tensor_test.hpp"

namespace actorpp::testing {

TEST_SUITE_BEGIN("runtime" * doctest::skip(on_another_transport()));

TEST_CASE("one rank's callback gets each sample's predictions, which add up to the evaluation") {
  Runtime runtime(tiny({"parallel.replicas=1", "parallel.tensor=2"}), MPI_COMM_WORLD);
  const bool listens = runtime.rank() == runtime.ranks() - 1;
  std::vector<Prediction> heard;
  if (listens) runtime.on_prediction([&](const Prediction& each) { heard.push_back(each); });
  // More samples than train.batch_size, of a sequence that a few steps learn in part.
  const at::Tensor tokens = at::arange(int64_t{7} * 8).remainder(3).view({7, 8});
  const Batch batch = {{"input_ids", tokens}};
  for (int step = 0; step < 3; ++step) runtime.step(batch);
  const EvalEvent event = runtime.evaluate(batch);
  if (!listens) return;

  REQUIRE(heard.size() == 7);
  double loss = 0;
  double right = 0;
  for (int64_t index = 0; const Prediction& each : heard) {
    CHECK(each.step == 3);
    CHECK(each.index == index);
    CHECK(at::tensor(each.labels).equal(tokens[index++].slice(0, 1)));
    loss += each.loss / 7;
    right += at::tensor(each.predictions).eq(at::tensor(each.labels)).sum().item<double>();
  }
  CHECK(loss == doctest::Approx(event.loss));
  CHECK(right > 0);
  CHECK(right / 49 == doctest::Approx(event.accuracy));
}

TEST_SUITE_END();

}  // namespace actorpp::testing
