#pragma once

#include "nn/pass.hpp"
#include "spec/components/components.hpp"

namespace actorpp::nn {

/// Where a microbatch's tokens go. The experts' rows are the tokens' choices, sorted by expert.
struct Routing {
  Variable weights;   // [tokens, top_k], in fp32
  at::Tensor slots;   // [tokens, top_k]: each choice's row
  at::Tensor tokens;  // each row's token
  at::Tensor counts;  // each expert's rows
};

/// Its logits, and all that follows from them, are in fp32 in every precision.
class Router {
 public:
  Router(const LayerWeights& weights, const RouterSpec& spec);

  Routing operator()(Pass& pass, const Variable& x) const;

 private:
  Variable logits_of(Pass& pass, const Variable& x) const;
  at::Tensor choose(const at::Tensor& logits) const;
  void count(Pass& pass, const at::Tensor& counts) const;

  RouterSpec spec_;
  int layer_;
  Topology::Moe::Balance balance_;
  Weight weight_;
  Weight bias_;
  Weight choice_bias_;  // its gradient collects the step's counts
};

}  // namespace actorpp::nn
