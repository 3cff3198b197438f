#include "schedule/fixed.hpp"

namespace actorpp {
namespace {

// Qi et al., arXiv 2401.10241. The later a stage, the longer it puts off its weight gradients,
// which then fill the time in which 1F1B drains.
void order_handcrafted(StageOrder& order, int depth) {
  using enum ActionKind;
  order.repeat(depth * order.later_stages(), {{Forward}});
  order.repeat(depth * order.stage(), {{Forward}, {BackwardInput}});
  order.repeat(order.chunks(), {{Forward}, {BackwardInput}, {BackwardWeight}});
}

}  // namespace

void order_zb_h1(StageOrder& order) { order_handcrafted(order, 1); }
void order_zb_h2(StageOrder& order) { order_handcrafted(order, 2); }

}  // namespace actorpp
