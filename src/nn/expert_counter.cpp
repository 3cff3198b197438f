#include "nn/expert_counter.hpp"

#include <ATen/ops/stack.h>

#include <utility>

#include "device/device.hpp"

namespace actorpp {

void ExpertCounter::add(int layer, const at::Tensor& tokens) {
  const auto [total, added] = by_layer_.try_emplace(layer);
  if (added) total->second = tokens.new_zeros(tokens.sizes());
  total->second.add_(tokens);
}

void ExpertCounter::end_step() {
  if (by_layer_.empty()) return;
  std::vector<at::Tensor> totals;
  totals.reserve(by_layer_.size());
  for (const auto& [layer, total] : by_layer_) totals.push_back(total);
  downloaded_ = download(at::stack(totals));
  for (const at::Tensor& total : totals) total.zero_();
}

std::vector<ExpertLoad> ExpertCounter::take() {
  const at::Tensor all = std::exchange(downloaded_, {});
  std::vector<ExpertLoad> load;
  if (!all.defined()) return load;
  for (const auto* row = all.const_data_ptr<int64_t>(); const auto& [layer, total] : by_layer_) {
    load.push_back({layer, {row, row + all.size(1)}});
    row += all.size(1);
  }
  return load;
}

}  // namespace actorpp
