#include <optional>
#include <vector>

#include "base/value_names.hpp"
#include "nn/components/norm.hpp"
#include "nn/components/positions.hpp"
#include "nn/functions.hpp"
#include "nn/model_layer.hpp"

namespace actorpp::nn {
namespace {

class Block final : public ModelLayer {
 public:
  Block(const LayerWeights& weights, const BlockSpec& spec)
      : ModelLayer(weights),
        dropout_(spec.dropout),
        ends_stack_(weights.spec().ends_stack(weights.layer())) {
    const auto make_branch = [&](const auto& branch) { return instantiate(weights, branch); };
    for (const BlockSpec::Sublayer& sublayer : spec.sublayers) {
      sublayers_.push_back(
          {Norm(weights, sublayer.norm), std::visit(make_branch, sublayer.branch)});
      if (sublayer.post_norm) sublayers_.back().post_norm.emplace(weights, *sublayer.post_norm);
    }
    if (spec.relative_bias) relative_bias_.emplace(weights, *spec.relative_bias);
  }

 private:
  struct Sublayer {
    Norm norm;
    std::unique_ptr<Branch> branch;
    std::optional<Norm> post_norm;
  };

  void compute(Pass& pass, Rows rows) const override {
    if (relative_bias_) pass.put(position_bias, (*relative_bias_)(pass, reach_of(rows)));
    const TensorRows tensor_rows(pass, rows);
    const bool drops = dropout_ > 0 && pass.mode() == Mode::Train;
    Variable x = pass.get(hidden, tensor_rows.own_rows(pass));
    // A branch adds the residual in its last product. With anything between them the next norm
    // does.
    Variable pending;
    for (const auto& [norm, branch, post_norm] : sublayers_) {
      const Variable normalized = pending.value.defined()
                                      ? norm.after_adding(pass, x, std::exchange(pending, {}))
                                      : norm(pass, x);
      const bool adds = !drops && !post_norm;
      const Variable y = branch->forward(pass, tensor_rows, normalized, adds ? x : Variable{});
      if (adds) {
        x = y;
      } else {
        pending = dropout(pass, post_norm ? (*post_norm)(pass, y) : y, dropout_);
      }
    }
    if (pending.value.defined()) x = add(pass, x, pending);
    pass.put(hidden, x);

    if (!ends_stack_) return;
    pass.drop(position_bias);
    pass.drop(encoder_output);
    if (follows_encoder()) pass.drop(value_names::lengths);
  }

  std::vector<Sublayer> sublayers_;
  std::optional<RelativeBias> relative_bias_;
  double dropout_;
  bool ends_stack_;
};

}  // namespace

std::unique_ptr<LayerInstance> instantiate(const LayerWeights& weights, const BlockSpec& spec) {
  return std::make_unique<Block>(weights, spec);
}

}  // namespace actorpp::nn
