#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "actorpp/runtime.hpp"

/// Parameters and buffers by name, in fp32.
struct PlainTraining {
  std::map<std::string, at::Tensor> start;
  std::map<std::string, at::Tensor> end;
};

/// Trains `model` again in plain LibTorch, for as many steps as `runtime` has taken: whole, in this
/// process, with torch::optim::SGD and unshuffled data. `lr` is by step, from 1; without it the
/// rate is the topology's.
PlainTraining train_in_plain_libtorch(const actorpp::Runtime& runtime, const actorpp::Model& model,
                                      const actorpp::Data& data,
                                      const std::function<double(int64_t)>& lr = {});

/// Throws unless every parameter and buffer has changed as it does in that training.
void check_against_plain_libtorch(actorpp::Runtime& runtime, const actorpp::Model& model,
                                  const actorpp::Data& data,
                                  const std::function<double(int64_t)>& lr = {});
