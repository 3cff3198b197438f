// Precompiled for speed alone: every file still includes what it uses.
#include <ATen/core/Tensor.h>

#include <nlohmann/json.hpp>

#include "pch/sim.hpp"
