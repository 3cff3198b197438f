#pragma once

#include <cstdint>

// On a GPU, work whose temporaries would outgrow the activations goes in blocks of these sizes.
// The operations and the memory model both read them.
namespace actorpp {

/// Scores of attention with a bias or dropout, over all heads.
inline constexpr int64_t attention_block_scores = int64_t{1} << 27;
inline constexpr int64_t loss_block_logits = int64_t{1} << 26;

}  // namespace actorpp
