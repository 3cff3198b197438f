#pragma once

// The random bits at (row, column) are
//   scramble(scramble(row + high half of the key) ^ scramble(column + low half of the key))
// in 32-bit arithmetic, which every vector unit has. These constants are all that the reference
// and the tuned kernels need in order to agree. NVRTC reads them too, and has no standard header.
namespace actorpp::ops {

// scramble is xorshift 16, multiply, xorshift 15, multiply, xorshift 15. Both multipliers are below
// 2^31, so that a product fits the int64 that the reference computes in.
inline constexpr unsigned first_multiplier = 0x21f0aaad;
inline constexpr unsigned second_multiplier = 0x735a2d97;

/// A fill sees its flat tensor as rows of this many elements.
inline constexpr long fill_row_length = 4096;

/// A number in (0, 1) is (the top bits + 1/2) / 2^fraction_bits, which is exact in fp32.
inline constexpr int fraction_bits = 23;

}  // namespace actorpp::ops
