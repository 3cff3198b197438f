#include "engine/fp8_group.hpp"

#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>

#include "tests/support/tensor_test.hpp"
#include "tests/support/thread_group.hpp"

namespace actorpp::testing {
namespace {

constexpr int fp8_members = 3;

/// `work(group)` for each member, in fp8.
template <class Function>
auto in_fp8_group(ThreadGroup& threads, const Function& work) {
  return threads.run([&](ProcessGroup& exact) {
    const auto stream = device_of(at::kCPU).make_stream(Device::Priority::Compute);
    return work(*make_fp8_group(exact, *stream));
  });
}

}  // namespace

TEST_CASE("numbers that e4m3 has cross unchanged at any magnitude, in a quarter of fp32's bytes") {
  // Each row is a block. Member 0 has none of them.
  const at::Tensor whole = at::randint(-15, 16, {5, 128}, at::kFloat)
                               .mul(at::tensor({0x1p-40F, 1.0F, 0x1p30F, 0.0F, 8.0F}).unsqueeze(1));
  const std::vector<Range> shards = {{0, 0}, {0, 2}, {2, 3}};
  ThreadGroup threads(fp8_members);
  for (const at::Tensor& gathered : in_fp8_group(threads, [&](ProcessGroup& group) {
         return group.all_gather(rows_of(whole, shards[group.rank()]), shards).wait();
       })) {
    CHECK(gathered.equal(whole));
  }
  CHECK(threads.sent_bytes(2) == 2 * 3 * 129);
}

TEST_CASE("all members get the same sum in fp8, of any size, and an overflow stays one") {
  const at::Tensor parts = at::randn({fp8_members, 7, 61}).to(at::kHalf);
  const at::Tensor addend = at::randn({7, 61}).to(at::kHalf);
  const auto sums = [&] {
    ThreadGroup threads(fp8_members);
    return in_fp8_group(threads, [&](ProcessGroup& group) {
      return group.all_reduce(parts[group.rank()], addend).wait().to(at::kFloat);
    });
  };
  const at::Tensor exact = parts.to(at::kFloat).sum(0);
  const std::vector<at::Tensor> finite = sums();
  for (const at::Tensor& sum : finite) CHECK(sum.equal(finite.front()));
  // Half a unit of e4m3's last place is at most 2^-4 of a value.
  CHECK(finite.front().sub(addend).sub(exact).norm().item<double>() <
        0x1p-4 * exact.norm().item<double>());

  parts[0][6][60] = INFINITY;
  for (const at::Tensor& sum : sums()) CHECK_FALSE(sum[6][60].isfinite().item<bool>());
}

}  // namespace actorpp::testing
