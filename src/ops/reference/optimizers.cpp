#include <cmath>

#include "ops/reference/reference.hpp"

namespace actorpp::ops::reference {

void adamw(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& average,
           const at::Tensor& square_average, const UpdateRule& rule, const AdamRule& adam,
           const at::Tensor& rounded) {
  gradient.mul_(rule.gradient_scale);
  average.lerp_(gradient, 1 - adam.beta1);
  square_average.mul_(adam.beta2).addcmul_(gradient, gradient, 1 - adam.beta2);
  // The gradient's memory is free from here on, so it holds the denominator.
  gradient.copy_(square_average)
      .sqrt_()
      .div_(std::sqrt(1 - std::pow(adam.beta2, adam.update)))
      .add_(adam.epsilon);
  weight.mul_(1 - rule.lr * rule.weight_decay)
      .addcdiv_(average, gradient, -rule.lr / (1 - std::pow(adam.beta1, adam.update)));
  gradient.zero_();
  if (rounded.defined()) rounded.copy_(weight);
}

void sgd(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& velocity,
         const UpdateRule& rule, double momentum) {
  gradient.mul_(rule.gradient_scale).add_(weight, rule.weight_decay);
  weight.sub_(velocity.defined() ? velocity.mul_(momentum).add_(gradient) : gradient, rule.lr);
  gradient.zero_();
}

at::Tensor sum_of_squares(const at::Tensor& flat) { return flat.to(at::kDouble).square().sum(); }

}  // namespace actorpp::ops::reference
