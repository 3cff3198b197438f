#include "nn/pass.hpp"

#include <stdexcept>
#include <utility>

#include "base/value_names.hpp"
#include "nn/parallel/context_shards.hpp"

namespace actorpp::nn {

Pass::Pass(const Values& inputs, const Context& context, int layer)
    : inputs_(inputs), context_(context), layer_(layer), values_(inputs) {
  if (mode() == Mode::Decode && context.cache == nullptr) {
    throw std::invalid_argument("decoding needs a cache");
  }
  if (mode() != Mode::Train) return;
  for (const Value& value : inputs) {
    if (value.carries_gradient) tape_->add_input(value.name);
  }
}

std::span<const int64_t> Pass::integers(std::string_view name) {
  const at::Tensor given = input(name);
  const at::Tensor& here = given.is_cpu() && given.is_contiguous()
                               ? given
                               : host_copies_.emplace_back(given.cpu().contiguous());
  return {here.const_data_ptr<int64_t>(), static_cast<size_t>(here.numel())};
}

Rows Pass::rows(std::string_view lengths_name) {
  const std::span<const int64_t> lengths = integers(lengths_name);
  if (const ProcessGroup* group = context_group()) {
    return keep(context_rows(lengths, context_.sequence_mode, group->rank(), group->size()));
  }
  return keep(whole_samples(lengths, cache() != nullptr ? cache()->position : 0));
}

Variable Pass::get(std::string_view name, Rows rows) const {
  return {values_.at(name), rows, tape_->output_slot(name)};
}

void Pass::put(std::string_view name, const Variable& variable) {
  values_.set(name, variable.value, variable.requires_grad());
  tape_->set_output(name, variable.slot);
}

void Pass::drop(std::string_view name) {
  values_.erase(name);
  tape_->set_output(name, no_slot);
}

void Pass::drop_all() {
  for (const Value& value : inputs_) drop(value.name);
}

ops::Dropout Pass::dropout(double probability, Rows rows, int64_t first_column) {
  if (probability == 0 || mode() != Mode::Train || context_.pairs) return {};
  ops::Dropout result{probability};
  const std::span<const int64_t> samples = integers(value_names::samples);
  for (const Segment& segment : rows) {
    const uint64_t key = ops::random_key({context_.seed, static_cast<uint64_t>(context_.step),
                                          static_cast<uint64_t>(samples[segment.sample]),
                                          static_cast<uint64_t>(layer_), dropout_sites_});
    result.keys.push_back(ops::key_from(key, segment.first, first_column));
  }
  ++dropout_sites_;
  return result;
}

void Pass::forward_and_backward(const Variable& x,
                                const std::function<void(const Variable&)>& forward) {
  constexpr std::string_view name = "x";
  std::unique_ptr<Tape> outer = std::exchange(tape_, std::make_unique<Tape>());
  Variable inner = x;
  if (x.requires_grad()) inner.slot = tape_->add_input(name);
  forward(inner);
  const Values gradients = std::exchange(tape_, std::move(outer))->run({}, nullptr);
  if (const Value* found = gradients.find(name)) tape_->accumulate(x.slot, found->tensor);
}

ForwardResult Pass::finish() {
  if (tape_->empty()) tape_.reset();
  return {std::move(values_), std::move(tape_)};
}

}  // namespace actorpp::nn
