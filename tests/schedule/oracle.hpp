#pragma once

#include <array>
#include <cmath>

#include "actorpp/schedule.hpp"

namespace actorpp::testing {

/// Costs and bubble rates from Qi et al., arXiv 2401.10241, Tables 9 and 5, on 8 stages. ZB-H2's
/// rate is over the span. ZBV's is that of PyTorch's fixed order.
struct OracleRow {
  int chunks = 0;
  PieceCost cost;
  double one_f_one_b = 0;
  double zb_h1 = 0;
  double zb_h2 = 0;
  double zbv = 0;
  double zb_2p = 0;  // searched, without a barrier

  /// To four decimals, as in the table.
  double rate(double time) const {
    const double work = chunks * (cost.forward + cost.backward_input + cost.backward_weight);
    return std::round((1 - work / time) * 1e4) / 1e4;
  }
};

inline constexpr int oracle_stages = 8;
inline constexpr std::array<OracleRow, 4> oracle{{
    {24, {18.522, 18.086, 9.337, 0.601}, 0.2431, 0.1585, 0.1083, 0.0728, 0.0433},
    {32, {18.513, 18.086, 9.331, 0.626}, 0.1985, 0.1242, 0.0837, 0.0563, 0.0039},
    {24, {29.718, 29.444, 19.927, 0.527}, 0.2347, 0.1323, 0.0698, 0.0601, 0.0029},
    {64, {29.935, 29.621, 19.388, 0.535}, 0.1091, 0.0554, 0.0294, 0.0236, 0.0010},
}};

}  // namespace actorpp::testing
