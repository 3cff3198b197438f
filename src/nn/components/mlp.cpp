#include "nn/functions.hpp"
#include "nn/model_layer.hpp"
#include "nn/parallel/split_linear.hpp"

namespace actorpp::nn {
namespace {

class Mlp final : public Branch {
 public:
  Mlp(const LayerWeights& weights, const MlpSpec& spec)
      : spec_(spec), input_(weights, spec.input), output_(weights, spec.output) {}

  Variable forward(Pass& pass, const TensorRows& rows, const Variable& x,
                   const Variable& residual) const override {
    const Variable inner = activate(pass, column_parallel(pass, rows, input_, x),
                                    activation_of(spec_.nonlinearity), spec_.gated());
    return row_parallel(pass, rows, output_, dropout(pass, inner, spec_.dropout), residual);
  }

 private:
  MlpSpec spec_;
  Linear input_;
  Linear output_;
};

}  // namespace

std::unique_ptr<Branch> instantiate(const LayerWeights& weights, const MlpSpec& spec) {
  return std::make_unique<Mlp>(weights, spec);
}

}  // namespace actorpp::nn
