#include "optim/muon.hpp"

#include <algorithm>
#include <cmath>

#include "spec/parameter_groups.hpp"

namespace actorpp {

void muon_momentum(const at::Tensor& gradient, const at::Tensor& buffer, double gradient_scale,
                   double momentum) {
  if (gradient_scale != 1) gradient.mul_(gradient_scale);
  buffer.lerp_(gradient, 1 - momentum);
  gradient.lerp_(buffer, momentum);
}

at::Tensor orthogonalize(const at::Tensor& matrix) {
  // The odd polynomial that each round applies to the singular values.
  constexpr double linear = 3.4445;
  constexpr double cubic = -4.775;
  constexpr double quintic = 2.0315;
  constexpr double least_norm = 1e-7;
  const bool tall = matrix.size(0) > matrix.size(1);
  at::Tensor wide = tall ? matrix.t() : matrix;
  wide.div_(wide.norm().clamp_min(least_norm));
  for (int round = 0; round < newton_schulz_steps; ++round) {
    const at::Tensor gram = wide.mm(wide.t());
    wide = wide.addmm(gram.addmm(gram, gram, cubic, quintic), wide, linear);
  }
  return (tall ? wide.t() : wide).contiguous();
}

double muon_lr_factor(Topology::AdjustLr rule, const std::vector<int64_t>& shape) {
  const auto rows = static_cast<double>(shape[shape.size() - 2]);
  const auto columns = static_cast<double>(shape.back());
  if (rule == Topology::AdjustLr::Original) return std::sqrt(std::max(1.0, rows / columns));
  return 0.2 * std::sqrt(std::max(rows, columns));
}

}  // namespace actorpp
