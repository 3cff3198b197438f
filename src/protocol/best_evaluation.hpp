#pragma once

#include <cmath>
#include <cstdint>

namespace actorpp::protocol {

/// What checkpoint.keep_best and train.patience go by.
struct BestEvaluation {
  int64_t step = 0;  // 0 until there is a finite loss
  double loss = 0;
  int64_t evaluations_since = 0;
  int64_t evaluated_step = 0;  // the last one that has been noted

  /// Returns whether it is the best. Only an evaluation that was `due` uses up patience.
  bool note(int64_t of_step, double its_loss, bool due) {
    if (of_step <= evaluated_step) return false;
    evaluated_step = of_step;
    if (std::isfinite(its_loss) && (step == 0 || its_loss < loss)) {
      *this = {of_step, its_loss, 0, of_step};
      return true;
    }
    if (due) ++evaluations_since;
    return false;
  }

  bool exhausts(int64_t patience) const { return patience > 0 && evaluations_since >= patience; }
};

}  // namespace actorpp::protocol
