#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "nn/layer.hpp"
#include "nn/tape.hpp"
#include "nn/weights.hpp"
#include "ops/ops.hpp"

namespace actorpp::nn {

/// One microbatch on its way through one layer. Values that the layer leaves alone go on to the
/// next, and their gradients come back.
class Pass {
 public:
  Pass(const Values& inputs, const Context& context, int layer);

  const Context& context() const { return context_; }
  Mode mode() const { return context_.mode; }
  /// Null unless this worker has only some rows. One worker decodes by itself.
  ProcessGroup* context_group() const {
    return mode() == Mode::Decode ? nullptr : context_.context_group;
  }
  Tape& tape() { return *tape_; }
  bool learns(const Weight& weight) const {
    return mode() == Mode::Train && weight.gradient.defined();
  }

  at::Tensor input(std::string_view name) const { return inputs_.at(name); }
  /// An int64 input, readable here until the pass ends.
  std::span<const int64_t> integers(std::string_view name);
  /// Keeps `rows` until the pass ends.
  Rows keep(std::vector<Segment> rows) { return kept_rows_.emplace_back(std::move(rows)); }
  /// This worker's rows of the samples whose lengths are that input.
  Rows rows(std::string_view lengths_name);

  bool has(std::string_view name) const { return values_.find(name) != nullptr; }
  Variable get(std::string_view name, Rows rows = {}) const;
  void put(std::string_view name, const Variable& variable);
  void drop(std::string_view name);
  void drop_all();

  /// Keys by segment for the next place in this layer that drops out, which every worker of a group
  /// must count alike. Nothing drops outside training.
  ops::Dropout dropout(double probability, Rows rows, int64_t first_column = 0);
  /// For running the same places again, on other rows.
  uint64_t dropout_site() const { return dropout_sites_; }
  void rewind_dropout(uint64_t site) { dropout_sites_ = site; }

  /// Null unless decoding.
  DecodeCache* cache() const { return mode() == Mode::Decode ? context_.cache : nullptr; }

  /// Runs the backward of `forward` at once, so that nothing of it stays saved, and adds to the
  /// weights' gradients now. `forward` seeds the tape. The gradient of x waits in x's slot.
  void forward_and_backward(const Variable& x, const std::function<void(const Variable&)>& forward);

  ForwardResult finish();

 private:
  const Values& inputs_;
  const Context& context_;
  int layer_;
  Values values_;
  std::unique_ptr<Tape> tape_ = std::make_unique<Tape>();
  std::vector<at::Tensor> host_copies_;
  std::vector<std::vector<Segment>> kept_rows_;
  uint64_t dropout_sites_ = 0;
};

}  // namespace actorpp::nn
