// The tuned kernels, against their references in float64, on sizes that end inside a vector.
#include <ATen/Parallel.h>

#include <array>

#include "tests/ops/support.hpp"

namespace actorpp::ops::testing {
namespace {

using cpu::Kernels;

constexpr double limit = 3e-6;

/// A view with slack after each row or each column.
at::Tensor matrix(int64_t rows, int64_t columns, bool transposed, uint64_t seed) {
  if (transposed) return matrix(columns, rows, false, seed).t();
  return normal({rows, columns + 3}, seed).narrow(1, 1, columns);
}

void check_product(int64_t rows, int64_t columns, int64_t depth, int form) {
  INFO(rows, " x ", columns, " x ", depth, ", form ", form);
  const at::Tensor a = matrix(rows, depth, (form & 1) != 0, 1);
  const at::Tensor b = matrix(depth, columns, (form & 2) != 0, 2);
  const at::Tensor before = normal({rows + 1, columns + 2}, 3);
  const auto inside = [&](const at::Tensor& x) {
    return x.narrow(0, 0, rows).narrow(1, 1, columns);
  };
  const at::Tensor product = wide(a).mm(wide(b));
  for (int addend_kind = 0; addend_kind < 4; ++addend_kind) {
    on_every_instruction_set([&](const Kernels& kernels) {
      const at::Tensor actual = before.clone();
      const at::Tensor addend = std::array{at::Tensor(), normal({columns}, 4), inside(before),
                                           inside(actual)}[addend_kind];
      const at::Tensor expected = wide(before);
      inside(expected).copy_(addend.defined() ? product.add(addend) : product);
      cpu::matmul_into(kernels, inside(actual), a, b, addend);
      CHECK(error(actual, expected) < limit);
    });
  }
}

TEST_CASE("tuned products match in every form, and write nothing outside their output") {
  const int64_t sizes[][3] = {{0, 5, 3},      {5, 0, 3},     {6, 5, 0},     {1, 1, 1},
                              {1, 70, 37},    {4, 9, 130},   {9, 1, 20},    {7, 33, 1},
                              {32, 64, 64},   {23, 113, 17}, {301, 70, 90}, {13, 150, 801},
                              {70, 131, 390}, {48, 272, 400}};
  for (const auto& [rows, columns, depth] : sizes) {
    for (int form = 0; form < 4; ++form) check_product(rows, columns, depth, form);
  }
}

TEST_CASE("tuned products match for every height and width of tile") {
  for (int64_t rows = 1; rows <= 25; ++rows) {
    for (const int64_t columns : {3, 7, 12, 16, 31, 47, 64}) check_product(rows, columns, 5, 0);
  }
}

TEST_CASE("tuned attention matches, forward and backward") {
  const AttentionCase cases[] = {
      {{{}, {}, true, 1}, 2, 1, 4},
      {{{1, 0, 7, 33}, {1, 0, 7, 33}, true, 0.3}, 4, 2, 8},
      {{{150}, {150}, true, 0.125}, 3, 1, 64},
      {{{1, 70}, {101, 93}, true, 0.2, {0.25, {5, 6}}}, 2, 2, 21, true},
      {{{67, 3, 0, 2}, {5, 130, 4, 0}, false, 0.2, {0.5, {1, 2, 3, 4}}}, 2, 1, 80, true},
      {{{17}, {17}, false, 1}, 1, 1, 1},
      {{{300, 4}, {300, 4}, true, 0.2, {0.25, {5, 6}}, {}, /*window=*/70}, 2, 1, 12},
      {{{1, 70}, {101, 93}, true, 0.2, {}, {}, /*window=*/1}, 2, 2, 7, true},
  };
  for (const AttentionCase& test : cases) {
    CAPTURE(test.width);
    const AttentionOperands operands = test.operands(1);
    const Attended expected = reference::attention(wide(operands), test.shape);
    const at::Tensor arrived = normal(expected.output.sizes(), 4);
    const AttentionOperands expected_of = wide(operands);
    reference::attention_backward(wide(arrived), wide(operands), expected, test.shape, expected_of);
    on_every_instruction_set([&](const Kernels& kernels) {
      const Attended actual = cpu::attention(kernels, operands, test.shape);
      CHECK(error(actual.output, expected.output) < limit);
      CHECK(error(actual.statistics, expected.statistics) < limit);
      const AttentionOperands of = test.operands(5);
      cpu::attention_backward(kernels, arrived, operands, actual, test.shape, of);
      CHECK(error(of.query, expected_of.query) < limit);
      CHECK(error(of.key, expected_of.key) < limit);
      CHECK(error(of.value, expected_of.value) < limit);
      if (test.biased) CHECK(error(of.bias, expected_of.bias) < limit);
    });
  }
}

/// Calls test(kernels, rows, width).
template <class Test>
void on_awkward_sizes(const Test& test) {
  const int64_t sizes[][2] = {{0, 6}, {3, 2}, {5, 38}, {2, 64}, {9, 4134}};
  for (const auto& size : sizes) {
    CAPTURE(size[1]);
    on_every_instruction_set([&](const Kernels& kernels) { test(kernels, size[0], size[1]); });
  }
}

TEST_CASE("tuned norms match") {
  on_awkward_sizes([](const Kernels& kernels, int64_t rows, int64_t width) {
    const at::Tensor x = normal({rows, width}, 1).add(2);
    const at::Tensor weight = normal({width}, 2);
    const at::Tensor arrived = normal({rows, width}, 3);
    for (const NormKind kind : {NormKind::RootMeanSquare, NormKind::Layer}) {
      const at::Tensor bias = kind == NormKind::Layer ? normal({width}, 4) : at::Tensor();
      const Normalized actual = cpu::norm(kernels, kind, x, weight, bias, 0.01);
      const Normalized expected = reference::norm(kind, wide(x), wide(weight), wide(bias), 0.01);
      CHECK(error(actual.output, expected.output) < limit);
      for (const at::Tensor& addend : {at::Tensor(), normal({rows, width}, 5)}) {
        const auto of =
            cpu::norm_backward(kernels, kind, arrived, x, weight, actual.statistics, addend);
        const auto expected_of = reference::norm_backward(
            kind, wide(arrived), wide(x), wide(weight), expected.statistics, wide(addend));
        CHECK(error(of.input, expected_of.input) < limit);
        CHECK(error(of.weight, expected_of.weight) < limit);
        if (bias.defined()) CHECK(error(of.bias, expected_of.bias) < limit);
      }
    }
  });
}

TEST_CASE("tuned rotation matches, and leaves the other heads alone") {
  on_awkward_sizes([](const Kernels& kernels, int64_t rows, int64_t width) {
    const at::Tensor angles = normal({rows, width / 2}, 1);
    for (const bool inverse : {false, true}) {
      const at::Tensor actual = normal({rows, 3, width}, 2);
      const at::Tensor expected = wide(actual);
      cpu::rotate(kernels, actual.narrow(1, 0, 2), angles.cos(), angles.sin(), inverse);
      reference::rotate(expected.narrow(1, 0, 2), angles.cos(), angles.sin(), inverse);
      CHECK(error(actual, expected) < limit);
    }
  });
}

TEST_CASE("tuned activations match, near zero and far from it") {
  on_awkward_sizes([](const Kernels& kernels, int64_t rows, int64_t width) {
    for (const Activation function : activations) {
      for (const bool gated : {false, true}) {
        for (const double deviation : {1, 100}) {
          const at::Tensor x = normal({rows, width}, 1, deviation);
          const at::Tensor arrived = normal({rows, gated ? width / 2 : width}, 2);
          CHECK(error(cpu::activate(kernels, function, gated, x),
                      reference::activate(function, gated, wide(x))) < limit);
          CHECK(error(cpu::activate_backward(kernels, function, gated, arrived, x),
                      reference::activate_backward(function, gated, wide(arrived), wide(x))) <
                limit);
        }
      }
    }
  });
}

TEST_CASE("tuned cross-entropy matches, on logits too large to exponentiate") {
  on_awkward_sizes([](const Kernels& kernels, int64_t rows, int64_t width) {
    for (const double offset : {-300, 0, 300}) {
      const at::Tensor actual = normal({rows, width}, 1, 4).add(offset);
      const at::Tensor expected = wide(actual);
      const at::Tensor targets = normal({rows, width}, 2).argmax(1);
      CHECK(error(cpu::cross_entropy(kernels, actual, targets, 2),
                  reference::cross_entropy(expected, targets, 2)) < limit);
      CHECK(error(actual, expected) < limit);
    }
  });
}

TEST_CASE("the tuned halves of a softmax match, on logits too large to exponentiate") {
  on_awkward_sizes([](const Kernels& kernels, int64_t rows, int64_t width) {
    for (const double offset : {-300, 0, 300}) {
      const at::Tensor actual = normal({rows, width}, 1, 4).add(offset);
      const at::Tensor expected = wide(actual);
      const at::Tensor sums = reference::log_sum_exp(expected);
      CHECK(error(cpu::log_sum_exp(kernels, actual).sub(offset), sums.sub(offset)) < limit);
      cpu::exponentiate(kernels, actual, sums, 2);
      reference::exponentiate(expected, sums, 2);
      CHECK(error(actual, expected) < limit);
    }
  });
}

TEST_CASE("tuned random numbers are the reference's") {
  on_awkward_sizes([](const Kernels& kernels, int64_t rows, int64_t width) {
    const uint64_t key = 0xfffffffe'fffffff0;  // both counters wrap
    const at::Tensor actual = at::empty({rows, width});
    const at::Tensor expected = at::empty({rows, width});
    cpu::fill_normal(kernels, actual, key, 2);
    reference::fill_normal(expected, key, 2);
    CHECK(error(actual, expected) < limit);
    cpu::fill_uniform(kernels, actual, key, 0.3);
    reference::fill_uniform(expected, key, 0.3);
    CHECK(actual.equal(expected));

    const std::vector<int64_t> lengths{rows / 2, 0, rows - rows / 2};
    const Dropout dropout{0.3, {key, 1, 2}};
    CHECK(cpu::dropout(kernels, actual, lengths, dropout)
              .equal(reference::dropout(actual, lengths, dropout)));
  });
}

TEST_CASE("tuned optimizers and sums of squares match") {
  on_awkward_sizes([](const Kernels& kernels, int64_t rows, int64_t width) {
    const UpdateRule rule{.lr = 0.05, .weight_decay = 0.1, .gradient_scale = 0.5};
    for (const int optimizer : {0, 1, 2}) {
      std::array<at::Tensor, 4> ours;
      std::array<at::Tensor, 4> exact;
      for (int index = 0; index < 4; ++index) {
        ours[index] = normal({rows * width}, index);
        if (index == 3) ours[index].abs_();
        exact[index] = wide(ours[index]);
      }
      CHECK(error(cpu::sum_of_squares(kernels, ours[1]), reference::sum_of_squares(exact[1])) <
            1e-13);
      if (optimizer == 0) {
        cpu::adamw(kernels, ours[0], ours[1], ours[2], ours[3], rule, {0.8, 0.9, 0.01, 3}, {});
        reference::adamw(exact[0], exact[1], exact[2], exact[3], rule, {0.8, 0.9, 0.01, 3}, {});
      } else if (optimizer == 1) {
        cpu::sgd(kernels, ours[0], ours[1], ours[2], rule, 0.7);
        reference::sgd(exact[0], exact[1], exact[2], rule, 0.7);
      } else {
        cpu::sgd(kernels, ours[0], ours[1], {}, rule, 0);
        reference::sgd(exact[0], exact[1], {}, rule, 0);
      }
      for (int index = 0; index < 4; ++index) CHECK(error(ours[index], exact[index]) < limit);
    }
  });
}

/// What each kernel makes of x [rows, 4 * width].
std::vector<at::Tensor> every_result(const Kernels& kernels, const at::Tensor& x) {
  const int64_t rows = x.size(0);
  const at::Tensor weight = normal({x.size(1)}, 2);
  const at::Tensor arrived = normal(x.sizes(), 3);
  std::vector<at::Tensor> results{cpu::sum_of_squares(kernels, x), x.clone(),
                                  at::empty({rows, rows})};
  results.push_back(cpu::cross_entropy(kernels, results[1], arrived.argmax(1), 1));
  cpu::matmul_into(kernels, results[2], x, arrived.t(), {});

  const Normalized normalized = cpu::norm(kernels, NormKind::RootMeanSquare, x, weight, {}, 1e-5);
  const NormGradients of = cpu::norm_backward(kernels, NormKind::RootMeanSquare, arrived, x, weight,
                                              normalized.statistics, {});
  results.insert(results.end(), {normalized.output, of.input, of.weight});
  for (const Activation function : activations) {
    results.push_back(cpu::activate(kernels, function, true, x));
    results.push_back(cpu::activate_backward(kernels, function, false, x, x));
  }

  const at::Tensor heads = x.view({rows, 4, -1});
  const AttentionOperands operands{heads, arrived.view_as(heads), arrived.view_as(heads),
                                   normal({4, 2 * rows - 1}, 4)};
  const AttentionShape shape{{rows - 9, 9}, {rows - 9, 9}, true, 0.1};
  const Attended attended = cpu::attention(kernels, operands, shape);
  const AttentionOperands gradients{heads.clone(), heads.clone(), heads.clone(),
                                    operands.bias.clone()};
  cpu::attention_backward(kernels, arrived, operands, attended, shape, gradients);
  results.insert(results.end(), {attended.output, gradients.query, gradients.key, gradients.value,
                                 gradients.bias});
  return results;
}

TEST_CASE("a NaN or an infinity reaches every tuned kernel's result") {
  for (const float poison : {NAN, INFINITY}) {
    const at::Tensor x = normal({20, 44}, 1);
    x[5][3].fill_(poison);
    on_every_instruction_set([&](const Kernels& kernels) {
      int index = 0;
      for (const at::Tensor& result : every_result(kernels, x)) {
        INFO(poison, " in result ", index);
        CHECK_FALSE(all_finite(result));
        ++index;
      }
    });
  }
}

TEST_CASE("neither the thread count nor the address changes a bit of a tuned result") {
  const Kernels& kernels = *cpu::supported_kernels().front();
  const at::Tensor x = normal({260, 300}, 1);
  const int threads = at::get_num_threads();
  at::set_num_threads(1);
  const std::vector<at::Tensor> alone = every_result(kernels, x);
  at::set_num_threads(3);
  const std::vector<at::Tensor> shared =
      every_result(kernels, at::empty({x.numel() + 1}).slice(0, 1).view_as(x).copy_(x));
  at::set_num_threads(threads);
  for (size_t index = 0; index < alone.size(); ++index) {
    CAPTURE(index);
    CHECK(alone[index].equal(shared[index]));
  }
}

TEST_CASE("operations take strided inputs, and refuse shapes that do not fit") {
  const at::Tensor x = normal({6, 16}, 1).slice(1, 0, 16, 2);
  CHECK(error(matmul(x, x.t()), wide(x).mm(wide(x).t())) < limit);
  CHECK(error(activate(Activation::Silu, true, x), activate(Activation::Silu, true, wide(x))) <
        limit);
  CHECK(error(sum_of_squares(x), wide(x).square().sum()) < 1e-13);

  CHECK_THROWS_AS(matmul(x, x), c10::Error);
  CHECK_THROWS_AS(norm(NormKind::Layer, x, normal({7}, 2), {}, 1), c10::Error);
  CHECK_THROWS_AS(cross_entropy(x.clone(), x.new_full({6}, 8, at::kLong), 1), c10::Error);
  CHECK_THROWS_AS(dropout(x, std::vector<int64_t>{7}, {0.5, {1}}), c10::Error);
  const at::Tensor heads = normal({6, 2, 4}, 3);
  CHECK_THROWS_AS(attention({heads, heads, heads}, {{7}, {6}}), c10::Error);
  CHECK_THROWS_AS(attention({heads, heads, heads, normal({2, 9}, 4)}, {{6}, {6}}), c10::Error);
}

}  // namespace
}  // namespace actorpp::ops::testing
