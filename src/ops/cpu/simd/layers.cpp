#include "ops/cpu/simd/entries.hpp"
#include "ops/cpu/simd/math.hpp"
#include "ops/cpu/simd/shuffles.hpp"

namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET {
namespace {

/// The sum of term(offset, lanes in use) over `count` elements.
template <class Term>
float sum_over(int64_t count, Term term) {
  Floats sum{};
  each_vector(count, [&](int64_t at, int used) { sum += first_lanes(term(at, used), used, 0); });
  return sum_of(sum);
}

/// Short runs in fp32, so that a wide vocabulary's many small terms are not rounded away.
template <class Term>
double long_sum_over(int64_t count, Term term) {
  constexpr int64_t run = 64 * lanes;
  double total = 0;
  for (int64_t start = 0; start < count; start += run) {
    total += sum_over(smaller(run, count - start),
                      [=](int64_t at, int used) { return term(start + at, used); });
  }
  return total;
}

float largest_in(const float* values, int64_t count) {
  Floats largest = broadcast(-infinity);
  each_vector(count, [&](int64_t at, int used) {
    largest = larger(largest, first_lanes(load(values + at, used), used, -infinity));
  });
  return largest_of(largest);
}

struct Activated {
  Floats value;
  Floats slope;
};

/// x * sigmoid(inner)
Activated self_gated(Floats x, Floats inner, Floats inner_slope) {
  const Floats gate = sigmoid(inner);
  return {x * gate, gate + x * gate * (1.0F - gate) * inner_slope};
}

[[gnu::always_inline]] inline Activated gelu_tanh(Floats x) {
  constexpr float linear = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  constexpr float cubic = 0.044715F * linear;
  return self_gated(x, x * (linear + cubic * x * x), linear + 3 * cubic * x * x);
}

[[gnu::always_inline]] inline Activated gelu_erf(Floats x) {
  // erfc by formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7.
  constexpr float root_half = std::numbers::sqrt2_v<float> / 2;
  const Floats t = 1.0F / (1.0F + 0.3275911F * root_half * absolute(x));
  const Floats bell = exponential(-0.5F * x * x);
  const Floats tail =
      0.5F * bell * t *
      polynomial(t, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429);
  const Floats below = x < 0.0F ? tail : 1.0F - tail;
  return {x * below, below + x * bell * (root_half * std::numbers::inv_sqrtpi_v<float>)};
}

/// Calls body(offset, lanes in use, f(x) and its slope) over `count` elements.
template <class Body>
[[gnu::flatten]] void each_activated(Activation function, const float* x, int64_t count,
                                     Body body) {
  const auto run = [&](auto apply) {
    each_vector(count, [&](int64_t at, int used) { body(at, used, apply(load(x + at, used))); });
  };
  switch (function) {
    case Activation::Silu:
      return run([](Floats v) { return self_gated(v, v, broadcast(1)); });
    case Activation::Relu:
      return run([](Floats v) {
        return Activated{v <= 0.0F ? Floats{} : v, v <= 0.0F ? Floats{} : broadcast(1)};
      });
    case Activation::GeluTanh:
      return run([](Floats v) { return gelu_tanh(v); });
    case Activation::GeluErf:
      return run([](Floats v) { return gelu_erf(v); });
  }
}

}  // namespace

void norm(const NormRows& rows, const float* bias, float epsilon, float* out, int64_t begin,
          int64_t end) {
  const int64_t width = rows.width;
  const float* weight = rows.weight;
  for (int64_t row = begin; row < end; ++row) {
    const float* x = rows.x + row * width;
    float mean = 0;
    if (rows.centered)
      mean = sum_over(width, [=](int64_t at, int used) { return load(x + at, used); }) / width;
    const float squares = sum_over(width, [=](int64_t at, int used) {
      const Floats centered = load(x + at, used) - mean;
      return centered * centered;
    });
    const float factor = 1 / __builtin_sqrtf(squares / width + epsilon);
    rows.statistics[2 * row] = mean;
    rows.statistics[2 * row + 1] = factor;
    each_vector(width, [=](int64_t at, int used) {
      const Floats y = (load(x + at, used) - mean) * factor * load(weight + at, used);
      store(out + row * width + at, bias != nullptr ? y + load(bias + at, used) : y, used);
    });
  }
}

void norm_input_gradient(const NormRows& rows, const float* gradient, const float* addend,
                         float* out, int64_t begin, int64_t end) {
  const int64_t width = rows.width;
  for (int64_t row = begin; row < end; ++row) {
    const int64_t start = row * width;
    const float mean = rows.statistics[2 * row];
    const float factor = rows.statistics[2 * row + 1];
    const auto normalized = [=, x = rows.x](int64_t at, int used) {
      return (load(x + start + at, used) - mean) * factor;
    };
    const auto weighted = [=, weight = rows.weight](int64_t at, int used) {
      return load(gradient + start + at, used) * load(weight + at, used);
    };
    const float offset = rows.centered ? sum_over(width, weighted) / width : 0;
    const float along =
        sum_over(width,
                 [=](int64_t at, int used) { return weighted(at, used) * normalized(at, used); }) /
        width;
    each_vector(width, [=](int64_t at, int used) {
      const Floats of_x = (weighted(at, used) - offset - normalized(at, used) * along) * factor;
      store(out + start + at, addend != nullptr ? of_x + load(addend + start + at, used) : of_x,
            used);
    });
  }
}

void norm_parameter_gradients(const NormRows& rows, const float* gradient, float* of_weight,
                              float* of_bias, int64_t begin, int64_t end) {
  __builtin_memset(of_weight + begin, 0, (end - begin) * sizeof(float));
  if (of_bias != nullptr) __builtin_memset(of_bias + begin, 0, (end - begin) * sizeof(float));
  for (int64_t row = 0; row < rows.rows; ++row) {
    const float* x = rows.x + row * rows.width;
    const float* of_y = gradient + row * rows.width;
    const float mean = rows.statistics[2 * row];
    const float factor = rows.statistics[2 * row + 1];
    each_vector(end - begin, [=](int64_t offset, int used) {
      const int64_t at = begin + offset;
      const Floats arrived = load(of_y + at, used);
      const Floats normalized = (load(x + at, used) - mean) * factor;
      store(of_weight + at, load(of_weight + at, used) + arrived * normalized, used);
      if (of_bias != nullptr) store(of_bias + at, load(of_bias + at, used) + arrived, used);
    });
  }
}

void rotate(Rows heads, int64_t head_count, int64_t half_width, const float* cos, const float* sin,
            float direction) {
  each_vector(half_width, [=](int64_t at, int used) {
    const Floats cosines = load(cos + at, used);
    const Floats sines = load(sin + at, used) * direction;
    for (int64_t head = 0; head < head_count; ++head) {
      float* x = heads.data + head * heads.stride + at;
      const Floats left = load(x, used);
      const Floats right = load(x + half_width, used);
      store(x, left * cosines - right * sines, used);
      store(x + half_width, right * cosines + left * sines, used);
    }
  });
}

void activate(Activation function, const float* x, const float* up, float* out, int64_t count) {
  each_activated(function, x, count, [=](int64_t at, int used, Activated f) {
    store(out + at, up != nullptr ? f.value * load(up + at, used) : f.value, used);
  });
}

void activate_backward(Activation function, const float* gradient, const float* x, const float* up,
                       float* of_x, float* of_up, int64_t count) {
  each_activated(function, x, count, [=](int64_t at, int used, Activated f) {
    Floats arrived = load(gradient + at, used);
    if (up != nullptr) {
      const Floats of_value = arrived * load(up + at, used);
      store(of_up + at, arrived * f.value, used);
      arrived = of_value;
    }
    store(of_x + at, arrived * f.slope, used);
  });
}

double cross_entropy(float* logits, int64_t count, int64_t target, float scale) {
  const float shift = largest_in(logits, count);
  const double scored = static_cast<double>(logits[target]) - shift;
  const double total = long_sum_over(count, [=](int64_t at, int used) {
    const Floats weight = exponential(load(logits + at, used) - shift);
    store(logits + at, weight, used);
    return weight;
  });
  const double of_target = (logits[target] / total - 1) * scale;
  const auto factor = static_cast<float>(scale / total);
  each_vector(count, [=](int64_t at, int used) {
    store(logits + at, load(logits + at, used) * factor, used);
  });
  logits[target] = static_cast<float>(of_target);
  return __builtin_log(total) - scored;
}

double log_sum_exp(const float* logits, int64_t count) {
  const float shift = largest_in(logits, count);
  return shift + __builtin_log(long_sum_over(count, [=](int64_t at, int used) {
           return exponential(load(logits + at, used) - shift);
         }));
}

void exponentiate(float* logits, int64_t count, double shift, double scale) {
  const auto rounded = static_cast<float>(shift);
  const auto factor = static_cast<float>(scale * __builtin_exp(rounded - shift));
  each_vector(count, [=](int64_t at, int used) {
    store(logits + at, exponential(load(logits + at, used) - rounded) * factor, used);
  });
}

void scale_and_add(float* out, const float* x, float weight, const float* addend, int64_t count) {
  each_vector(count, [=](int64_t at, int used) {
    const Floats before = addend != nullptr ? load(addend + at, used) : Floats{};
    store(out + at, load(x + at, used) * weight + before, used);
  });
}

float dot(const float* x, const float* y, int64_t count) {
  return sum_over(count,
                  [=](int64_t at, int used) { return load(x + at, used) * load(y + at, used); });
}

}  // namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET
