#include "report/ceilings.hpp"

#include <ATen/ops/empty.h>

#include <chrono>

#include "device/device.hpp"
#include "device/failure.hpp"
#include "device/threads.hpp"
#include "ops/activation_type.hpp"
#include "ops/fp8.hpp"
#include "ops/ops.hpp"

namespace actorpp::report {
namespace {

constexpr double long_enough_seconds = 0.02;
constexpr int64_t largest_side = 8192;
constexpr int64_t copied_elements = 32 << 20;  // far more than a cache holds

/// The least of a few, after one that warms up.
double least_seconds(Stream& stream, const std::function<void()>& work) {
  double least = HUGE_VAL;
  for (int round = 0; round < 4; ++round) {
    const auto began = std::chrono::steady_clock::now();
    work();
    stream.finish();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
    if (round > 0) least = std::min(least, took.count());
  }
  return least;
}

/// The best rate on squares, which grow until a product takes long enough to time. `prepare` gets a
/// random square and one for the result, and returns the product.
template <class Prepare>
double product_rate(Stream& stream, at::ScalarType type, const Prepare& prepare) {
  double best = 0;
  double seconds = 0;
  for (int64_t side = 128; side <= largest_side && seconds < long_enough_seconds; side *= 2) {
    // Not zeros, on which a GPU draws less power and runs faster.
    const at::Tensor row = at::empty({side + 1}, at::kFloat);
    ops::fill_normal(row, 0, 1);
    const at::Tensor x =
        row.to(stream.device(), type).repeat({side}).narrow(0, 0, side * side).view({side, side});
    seconds = least_seconds(stream, prepare(x, x.new_empty(x.sizes())));
    best = std::max(best, 2.0 * side * side * side / seconds);
  }
  return best;
}

}  // namespace

Ceilings measure_ceilings(const std::string& device, const Topology::Train& train) {
  Ceilings ceilings;
  const at::ScalarType type = ops::activation_type(train.precision);
  failure_in([&] {
    use_threads_here(train.threads.value_or(1));
    const auto stream = device_of(at::Device(device)).make_stream(Device::Priority::Compute);
    stream->enter();
    ceilings.flops = product_rate(*stream, type, [](const at::Tensor& x, const at::Tensor& out) {
      return [=] { ops::matmul_into(out, x, x.t()); };
    });
    if (train.precision == Topology::Precision::Fp8) {
      ceilings.fp8_flops =
          product_rate(*stream, type, [](const at::Tensor& x, const at::Tensor& out) {
            return [out, cast = ops::cast_to_fp8(x, {.maxima = ops::maxima(x)}).plain] {
              ops::scaled_product_into(out, cast, cast);
            };
          });
    }
    const at::Tensor halves =
        at::empty({2, copied_elements}, at::TensorOptions(stream->device())).fill_(1);
    ceilings.bytes = static_cast<double>(halves.nbytes()) /
                     least_seconds(*stream, [&] { halves[0].copy_(halves[1]); });
  });
  return ceilings;
}

}  // namespace actorpp::report
