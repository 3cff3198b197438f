#pragma once

#include "nn/pass.hpp"

namespace actorpp::nn {

/// How an all-to-all divides a matrix among the members: so many of its rows or columns for each.
struct Division {
  int dimension = 0;
  std::vector<int64_t> counts;
};

/// A differentiable all-to-all. It sends the parts of x that `sent` says, and joins what arrives
/// as `received` says. Every member calls it, rows or no rows.
Variable exchange(Pass& pass, ProcessGroup& group, const Variable& x, const Division& sent,
                  const Division& received);

}  // namespace actorpp::nn
