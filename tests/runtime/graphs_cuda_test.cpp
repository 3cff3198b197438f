// CUDA graphs under what only a user's own loop can force. test_cuda_graphs.py has the rest.
#include <c10/util/ScopeExit.h>

#include <cstdlib>

#include "tests/runtime/tiny.hpp"
#include "tests/support/tensor_test.hpp"

namespace actorpp::testing {

TEST_CASE("graphs outlast a generation, and are captured again after a move" *
          doctest::skip(!on_another_transport())) {
  std::vector<std::string> said;
  const auto train = [&](const char* graphs) {
    setenv("ACTORPP_CUDA_GRAPHS", graphs, /*replace=*/1);
    const auto afterwards = c10::make_scope_exit([] { unsetenv("ACTORPP_CUDA_GRAPHS"); });
    RuntimeOptions options;
    options.rebalancer = [](const std::vector<int>& blocks, const StepEvent& step) {
      return step.step == 5 ? std::vector{3, 1} : blocks;
    };
    options.on_warning = [&](const std::string& line) {
      if (has(line, "CUDA graphs")) said.push_back(line);
    };
    Runtime runtime(tiny({"pipeline.device=cuda", "parallel.replicas=1", "train.steps=12"}),
                    options);
    while (runtime.steps_taken() < 4) runtime.step();
    runtime.generate("a prompt that outgrows the table of rotary angles", {.max_new_tokens = 2});
    runtime.train();
    return weights_of(runtime);
  };
  const at::Tensor eager = train("0");
  const at::Tensor replayed = train("1");
  CHECK(said == std::vector<std::string>{"blocks replay as CUDA graphs from step 3",
                                         "blocks replay as CUDA graphs from step 10"});
  // A real GPU's sums have no fixed order.
  CHECK((std::getenv("EMULATED_GPUS") != nullptr ? replayed.equal(eager)
                                                 : replayed.allclose(eager, 1e-4, 1e-6)));
}

}  // namespace actorpp::testing
