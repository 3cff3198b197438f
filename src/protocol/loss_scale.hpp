#pragma once

#include <algorithm>
#include <cstdint>

namespace actorpp::protocol {

/// fp16's dynamic loss scale, with the defaults of torch.amp.GradScaler and Megatron's floor of 1.
struct LossScale {
  static constexpr int64_t growth_interval = 2000;

  double scale = 1;
  int64_t finite_steps = 0;  // since the scale last changed

  void update(bool overflowed) {
    if (!overflowed && ++finite_steps < growth_interval) return;
    scale = std::clamp(overflowed ? scale / 2 : scale * 2, 1.0, 0x1p64);
    finite_steps = 0;
  }
};

}  // namespace actorpp::protocol
