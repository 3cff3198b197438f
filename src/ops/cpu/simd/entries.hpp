#pragma once

#include <type_traits>

#include "ops/cpu/kernels.hpp"
#include "ops/cpu/simd/vector.hpp"

// Declares a function for each entry of Kernels, with that entry's signature.
namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET {

template <class Pointer>
using Entry = std::remove_pointer_t<Pointer>;

Entry<decltype(Kernels::multiply)> multiply;
Entry<decltype(Kernels::dot_products)> dot_products;
Entry<decltype(Kernels::attention_scratch_floats)> attention_scratch_floats;
Entry<decltype(Kernels::attention)> attention;
Entry<decltype(Kernels::attention_backward)> attention_backward;
Entry<decltype(Kernels::delta_scratch_floats)> delta_scratch_floats;
Entry<decltype(Kernels::gated_delta)> gated_delta;
Entry<decltype(Kernels::gated_delta_backward)> gated_delta_backward;
Entry<decltype(Kernels::convolve)> convolve;
Entry<decltype(Kernels::convolve_backward)> convolve_backward;
Entry<decltype(Kernels::scale_and_add)> scale_and_add;
Entry<decltype(Kernels::dot)> dot;
Entry<decltype(Kernels::norm)> norm;
Entry<decltype(Kernels::norm_input_gradient)> norm_input_gradient;
Entry<decltype(Kernels::norm_parameter_gradients)> norm_parameter_gradients;
Entry<decltype(Kernels::rotate)> rotate;
Entry<decltype(Kernels::activate)> activate;
Entry<decltype(Kernels::activate_backward)> activate_backward;
Entry<decltype(Kernels::cross_entropy)> cross_entropy;
Entry<decltype(Kernels::log_sum_exp)> log_sum_exp;
Entry<decltype(Kernels::exponentiate)> exponentiate;
Entry<decltype(Kernels::fill_normal)> fill_normal;
Entry<decltype(Kernels::fill_uniform)> fill_uniform;
Entry<decltype(Kernels::dropout)> dropout;
Entry<decltype(Kernels::adamw)> adamw;
Entry<decltype(Kernels::sgd)> sgd;
Entry<decltype(Kernels::sum_of_squares)> sum_of_squares;
Entry<decltype(Kernels::widen)> widen;
Entry<decltype(Kernels::narrow)> narrow;

}  // namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET
