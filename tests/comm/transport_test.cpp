#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/scalar_tensor.h>

#include <cmath>
#include <map>
#include <mutex>

#include "comm/mpi_node.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensor_test.hpp"

namespace actorpp::testing {

namespace {

constexpr int parcels_each = 12;

/// Shapes on both sides of the limit for riding in the head, and awkward ones.
Values sample_values(int from, int index, at::Device device) {
  const int64_t rows = int64_t{1} << index;
  Values values;
  values.set("hidden", at::arange(rows * 300, at::kFloat).add(from).view({rows, 300}).to(device),
             true);
  values.set("transposed", at::arange(rows * 7, at::kLong).view({rows, 7}).to(device).t());
  values.set("scalar", at::scalar_tensor(0.1 * index, at::kDouble));
  values.set("nothing", at::empty({0, 5}, at::kFloat).to(device));
  return index == 3 ? Values() : values;
}

Parcel sample_parcel(int from, int index) {
  const at::Device device = testing::device_of_rank(from);
  Values values = sample_values(from, index, device);
  values.set("index", at::scalar_tensor(index, at::kLong).to(device));
  return {.header = std::to_string(from), .values = std::move(values)};
}

bool same(const Values& first, const Values& second) {
  return std::ranges::equal(first, second, [](const Value& one, const Value& other) {
    return one.name == other.name && one.carries_gradient == other.carries_gradient &&
           one.tensor.dtype() == other.tensor.dtype() &&
           one.tensor.device() == other.tensor.device() && one.tensor.equal(other.tensor);
  });
}

}  // namespace

TEST_CASE("texts go to rank 0 and back, empty ones too, and no other rank holds them all") {
  const auto transport = testing::connect_ranks();
  const auto text_of = [](int rank) { return std::string(rank * 1000, 'a' + rank); };
  const std::vector<std::string> texts = transport->gather(text_of(transport->rank()));
  CHECK(std::ssize(texts) == (transport->rank() == 0 ? transport->ranks() : 0));
  for (int rank = 0; rank < std::ssize(texts); ++rank) CHECK(texts[rank] == text_of(rank));
  CHECK(transport->scatter(texts) == text_of(transport->rank()));
  CHECK(transport->broadcast(text_of(transport->rank() + 1)) == text_of(1));
  CHECK(transport->broadcast(text_of(transport->rank())).empty());
}

TEST_CASE("parcels arrive whole and in order, though the sender drops them and reuses the memory") {
  const auto transport = testing::connect_ranks();
  std::mutex mutex;
  std::map<int, std::vector<Parcel>> received;
  int count = 0;
  transport->listen([&](Parcel parcel) {
    const std::scoped_lock lock(mutex);
    const int from = std::stoi(parcel.header);
    received[from].push_back(std::move(parcel));
    ++count;
  });
  transport->barrier();

  const at::Device here = testing::device_of_rank(transport->rank());
  for (int index = 0; index < parcels_each; ++index) {
    for (int to = 0; to < transport->ranks(); ++to) {
      transport->send(to, sample_parcel(transport->rank(), index));
      const at::Tensor overwrite =
          at::full({int64_t{300} << index}, std::nanf(""), at::TensorOptions(here));
    }
  }
  poll_until([&] {
    const std::scoped_lock lock(mutex);
    return count == parcels_each * transport->ranks();
  });
  transport->listen(nullptr);
  for (const auto& [from, parcels] : received) {
    for (int index = 0; index < parcels_each; ++index) {
      Values values = parcels.at(index).values;
      CHECK(values.at("index").item<int>() == index);
      values.erase("index");
      CHECK(same(values, sample_values(from, index, at::kCPU)));
    }
  }
}

TEST_CASE("a transport closes with parcels on their way, and the next hears none of them") {
  for (int round = 0; round < 2; ++round) {
    std::atomic<int> strays = 0;
    const auto transport = testing::connect_ranks();
    transport->listen([&](const Parcel&) { ++strays; });
    transport->barrier();
    transport->listen(nullptr);
    transport->barrier();
    CHECK(strays == 0);
    const int next = (transport->rank() + 1) % transport->ranks();
    transport->send(next, sample_parcel(transport->rank(), 10));
  }
}

}  // namespace actorpp::testing
