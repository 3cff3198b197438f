#pragma once

#include <string>

#include "spec/components/components.hpp"
#include "spec/config.hpp"

namespace actorpp {

/// Where a family's rotary keys differ from Llama's.
struct RotaryDefaults {
  double theta = 10000;
  std::optional<double> partial;   // the default share of a head that turns, if it may be below 1
  bool yarn_is_long_rope = false;  // as in Phi-3's first configs
  bool names_type = false;  // an absent rope_scaling would mean something other than "default"
  std::string table = "rope_parameters";  // transformers 5's
};

/// From the keys of transformers 4 or 5, which it leaves in a form that both read.
RotaryPositions read_rotary(Config& config, int64_t head_width, int64_t max_positions,
                            const RotaryDefaults& defaults = {});

/// What YaRN multiplies attention's logits by, once for the query and once for the key.
double yarn_amplitude(double factor, double weight = 1);

}  // namespace actorpp
