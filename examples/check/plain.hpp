#pragma once

#include <cstdint>
#include <functional>

#include "actorpp/runtime.hpp"

/// Trains `model` again in plain LibTorch, for as many steps as `runtime` has taken: whole, in this
/// process, with torch::optim::SGD and unshuffled data. Throws unless every parameter and buffer
/// has changed alike. `lr` is by step, from 1; without it the rate is the topology's.
void check_against_plain_libtorch(actorpp::Runtime& runtime, const actorpp::Model& model,
                                  const actorpp::Data& data,
                                  const std::function<double(int64_t)>& lr = {});
