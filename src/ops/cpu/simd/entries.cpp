#include "ops/cpu/simd/entries.hpp"

#include "ops/cpu/simd/tiles.hpp"

namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET {

constinit const Kernels kernels{
    .lanes = lanes,
    .multiply_scratch_floats = packed_a_floats + packed_b_floats,
    .multiply = multiply,
    .dot_products = dot_products,
    .attention_scratch_floats = attention_scratch_floats,
    .attention = attention,
    .attention_backward = attention_backward,
    .delta_scratch_floats = delta_scratch_floats,
    .gated_delta = gated_delta,
    .gated_delta_backward = gated_delta_backward,
    .convolve = convolve,
    .convolve_backward = convolve_backward,
    .scale_and_add = scale_and_add,
    .dot = dot,
    .norm = norm,
    .norm_input_gradient = norm_input_gradient,
    .norm_parameter_gradients = norm_parameter_gradients,
    .rotate = rotate,
    .activate = activate,
    .activate_backward = activate_backward,
    .cross_entropy = cross_entropy,
    .log_sum_exp = log_sum_exp,
    .exponentiate = exponentiate,
    .fill_normal = fill_normal,
    .fill_uniform = fill_uniform,
    .dropout = dropout,
    .adamw = adamw,
    .sgd = sgd,
    .sum_of_squares = sum_of_squares,
    .widen = widen,
    .narrow = narrow,
};

}  // namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET
