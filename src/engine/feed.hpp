#pragma once

#include "engine/assignment.hpp"
#include "program/placement.hpp"
#include "protocol/messages.hpp"

namespace actorpp {

/// Deals an order's samples to a worker that holds the first piece. A context-parallel worker gets
/// only its own tokens. Lengths and targets stay whole, and tell each layer which rows those are.
class Feed {
 public:
  /// `order` is a Train, an Evaluate or a Decode.
  Feed(const Assignment& assignment, const Placement& placement, int worker,
       const protocol::Order& order);

  Values microbatch(int index) const;

  /// What the order's loss is a mean over, if it has an Objective; else 0.
  int64_t terms() const { return terms_; }

 private:
  const Samples* data_ = nullptr;
  SampleRange samples_;
  const Layout* layout_;
  int context_index_;
  int64_t first_part_;
  int64_t parts_;
  at::Tensor loss_scale_;
  at::Tensor step_sequences_;  // only for the balancing loss
  int64_t terms_ = 0;
  Values prompt_;
};

/// The next token, from the last row's logits. It depends only on them, the seed and `generated`.
int64_t choose_token(const at::Tensor& logits, const Sampling& sampling, int64_t generated);

}  // namespace actorpp
