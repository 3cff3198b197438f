#include "schedule/fixed.hpp"

namespace actorpp {

void order_1f1b(StageOrder& order) {
  order.repeat(order.later_stages(), {{ActionKind::Forward}});
  order.repeat(order.chunks(), {{ActionKind::Forward}, {ActionKind::Backward}});
}

}  // namespace actorpp
