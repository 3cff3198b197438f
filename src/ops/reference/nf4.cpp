#include <ATen/ops/stack.h>

#include "ops/reference/reference.hpp"

namespace actorpp::ops::reference {

void dequantize_nf4(const at::Tensor& out, const Nf4Values& values) {
  const auto& [codes, maxima, group, first] = values;
  const int64_t count = out.numel();
  const at::Tensor pairs = codes.slice(0, first / 2, (first + count + 1) / 2).to(at::kInt);
  const at::Tensor own = at::stack({pairs.bitwise_right_shift(4), pairs.bitwise_and(15)}, 1)
                             .flatten()
                             .narrow(0, first % 2, count);
  // Filled on the device, as a CUDA graph cannot capture a copy from the host's memory.
  const at::Tensor levels = maxima.new_empty({std::ssize(nf4_levels)});
  for (int64_t code = 0; code < levels.numel(); ++code) levels[code].fill_(nf4_levels[code]);
  const at::Tensor scales = maxima.slice(0, first / group, (first + count + group - 1) / group)
                                .unsqueeze(1)
                                .expand({-1, group})
                                .flatten();
  out.view({-1}).copy_(levels.index_select(0, own).mul_(scales.narrow(0, first % group, count)));
}

}  // namespace actorpp::ops::reference
