#include "engine/loading.hpp"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "ops/ops.hpp"

namespace actorpp {
namespace {

void initialize(const ParameterSpec& parameter, uint64_t seed, const at::Tensor& values) {
  const Initializer& rule = parameter.initializer;
  const uint64_t key = ops::random_key(seed, parameter.name);
  switch (rule.kind) {
    case Initializer::Kind::Constant:
      values.fill_(rule.value);
      break;
    case Initializer::Kind::Normal:
      ops::fill_normal(values, key, rule.value);
      break;
    case Initializer::Kind::Uniform:
      ops::fill_uniform(values, key, rule.value);
      break;
  }
  if (rule.zero_row) values.view(parameter.shape).select(0, *rule.zero_row).zero_();
}

}  // namespace

void load_slice(const Assignment& assignment, const TensorSlice& slice) {
  ParameterSpec whole = *slice.parameter;
  whole.shape = slice.parameter->whole_shape();
  const bool direct = slice.values.numel() == whole.elements();
  at::Tensor values = direct ? slice.values : slice.values.new_empty({whole.elements()});
  const auto source = std::ranges::find_if(
      assignment.sources, [&](const auto& candidate) { return candidate->has(whole, slice.slot); });
  if (source != assignment.sources.end()) {
    (*source)->read(whole, slice.slot, 0, values);
  } else if (slice.slot == weight_slot) {
    initialize(whole, assignment.topology.train.seed, values);
  } else {
    values.zero_();
  }
  if (direct) return;
  if (const auto& cut = whole.cut) {
    std::vector<at::Tensor> runs;
    for (const Share& run : cut->runs) {
      runs.push_back(values.view(whole.shape).narrow(cut->dimension, run.first, run.count));
    }
    values = at::cat(runs, cut->dimension).flatten();
  }
  slice.values.copy_(values.narrow(0, slice.offset, slice.values.numel()));
}

}  // namespace actorpp
