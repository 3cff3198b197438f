#include "ops/cpu/simd/entries.hpp"
#include "ops/cpu/simd/math.hpp"

namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET {
namespace {

/// Calls body(tap, the row that it meets) for a token.
template <class Body>
[[gnu::always_inline]] inline void each_tap(const Convolution& c, int64_t token, Body body) {
  for (int64_t tap = larger<int64_t>(c.taps - 1 - token, 0); tap < c.taps; ++tap) {
    body(tap, token - (c.taps - 1 - tap));
  }
}

[[gnu::always_inline]] inline Floats sum_of_taps(const Convolution& c, int64_t token, int64_t at,
                                                 int used) {
  Floats sum{};
  each_tap(c, token, [&](int64_t tap, int64_t row) {
    sum += load(c.weight.data + tap * c.weight.stride + at, used) *
           load(c.x.data + row * c.x.stride + at, used);
  });
  return sum;
}

}  // namespace

void convolve(const Convolution& given, Rows output) {
  const Convolution c = given;
  for (int64_t token = 0; token < c.tokens; ++token) {
    each_vector(c.channels, [&](int64_t at, int used) {
      const Floats sum = sum_of_taps(c, token, at, used);
      store(output.data + token * output.stride + at, sum * sigmoid(sum), used);
    });
  }
}

void convolve_backward(const Convolution& given, ConstRows of_output, Rows of_x, Rows of_weight) {
  const Convolution c = given;
  for (int64_t token = 0; token < c.tokens; ++token) {
    each_vector(c.channels, [&](int64_t at, int used) {
      const Floats sum = sum_of_taps(c, token, at, used);
      const Floats gate = sigmoid(sum);
      const Floats of_sum = load(of_output.data + token * of_output.stride + at, used) * gate *
                            (1.0F + sum * (1.0F - gate));
      each_tap(c, token, [&](int64_t tap, int64_t row) {
        float* of_row = of_x.data + row * of_x.stride + at;
        float* of_tap = of_weight.data + tap * of_weight.stride + at;
        const Floats before = row == token ? Floats{} : load(of_row, used);
        store(of_row, before + of_sum * load(c.weight.data + tap * c.weight.stride + at, used),
              used);
        store(of_tap, load(of_tap, used) + of_sum * load(c.x.data + row * c.x.stride + at, used),
              used);
      });
    });
  }
}

}  // namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET
