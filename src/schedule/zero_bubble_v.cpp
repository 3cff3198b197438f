#include <algorithm>

#include "schedule/fixed.hpp"

namespace actorpp {

// Qi et al., arXiv 2401.10241, section 6. A microbatch goes down the stages and comes back up.
void order_zbv(StageOrder& order) {
  using enum ActionKind;
  constexpr StageOrder::Step f_down{Forward, 0};
  constexpr StageOrder::Step b_down{BackwardInput, 0};
  constexpr StageOrder::Step w_down{BackwardWeight, 0};
  constexpr StageOrder::Step f_up{Forward, 1};
  constexpr StageOrder::Step b_up{BackwardInput, 1};
  constexpr StageOrder::Step w_up{BackwardWeight, 1};
  const int earlier = order.stage();
  const int later = order.later_stages();
  const int steady = std::max(order.chunks() - order.stages(), order.stages() - 1);

  order.repeat(2 * later + 1, {f_down});
  order.repeat(earlier, {f_up, f_down});
  order.repeat(later + 1, {f_up, b_up, w_up});
  order.repeat(steady, {f_down, b_down, w_down, f_up, b_up, w_up});
  order.repeat(earlier, {b_down, b_up});
  order.repeat(later + 1, {b_down, w_down});
  order.repeat(earlier, {w_up});
  order.repeat(earlier, {w_down});
}

}  // namespace actorpp
