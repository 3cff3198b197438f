#include "schedule/fixed.hpp"

namespace actorpp {

void order_gpipe(StageOrder& order) {
  order.repeat(order.chunks(), {{ActionKind::Forward}});
  order.repeat(order.chunks(), {{ActionKind::Backward}});
}

}  // namespace actorpp
