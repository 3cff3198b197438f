#include <fmt/format.h>

#include <string>

#include "spec/families/rotary.hpp"

#include <cmath>
#include "base/text.hpp"

namespace actorpp {
namespace {

constexpr int64_t max_original_positions = int64_t{1} << 40;

/// The table of transformers 4 comes before that of 5, and an override before either. The other
/// table still gives what the first leaves out.
class RotaryKeys {
 public:
  RotaryKeys(Config& config, std::string newer) : config_(config), newer_(std::move(newer)) {
    for (const std::string& table : {std::string("rope_scaling"), newer_}) {
      if (config.has(table) && !config.value(table).is_object()) {
        config.refuse(table, "must be a table, such as { rope_type = \"linear\", factor = 2.0 }");
      }
    }
  }

  std::string operator()(const std::string& name, const std::string& other_name = {}) const {
    std::vector<std::string> keys = {"rope_scaling." + name, newer_ + "." + name};
    if (!other_name.empty()) keys.push_back(other_name);
    std::string chosen;
    for (const std::string& key : keys) {
      if (!config_.has(key)) continue;
      if (chosen.empty() || (config_.overridden(key) && !config_.overridden(chosen))) chosen = key;
    }
    if (!chosen.empty()) return chosen;
    return config_.has(newer_) ? keys[1] : keys[0];
  }

 private:
  Config& config_;
  std::string newer_;
};

/// Each of these reads one rope_type, and adds its keys to the `scaling` of an export.
struct ScalingReader {
  Config& config;
  const RotaryKeys& key;
  int64_t max_positions;
  RotaryPositions& rotary;
  nlohmann::json& scaling;

  double number(const std::string& name, std::optional<double> fallback) const {
    const double given = config.positive(key(name), fallback);
    if (config.has(key(name))) scaling[name] = given;
    return given;
  }

  // Phi-3 keeps this beside the table, and transformers then prefers it.
  int64_t original_positions() const {
    const std::string name = "original_max_position_embeddings";
    const bool beside =
        config.has(name) && (config.overridden(name) || !config.overridden(key(name)));
    const int64_t positions =
        config.size(beside ? name : key(name), max_positions, max_original_positions);
    if (config.has(name)) config.set(name, positions);
    return scaling[name] = positions;
  }

  void linear() const { rotary.factor = number("factor", std::nullopt); }

  void llama3() const {
    linear();
    RotaryPositions::Ramp& ramp = rotary.ramp.emplace();
    ramp.low_frequency_factor = number("low_freq_factor", std::nullopt);
    ramp.high_frequency_factor = number("high_freq_factor", std::nullopt);
    ramp.original_positions = original_positions();
    if (ramp.high_frequency_factor <= ramp.low_frequency_factor) {
      config.refuse(key("high_freq_factor"), "must be above low_freq_factor");
    }
  }

  double stretch(int64_t original) const {
    return number("factor", static_cast<double>(max_positions) / static_cast<double>(original));
  }

  void yarn() const {
    RotaryPositions::Yarn& yarn = rotary.yarn.emplace();
    yarn.original_positions = original_positions();
    scaling["factor"] = rotary.factor = stretch(yarn.original_positions);
    yarn.fast_rotations = number("beta_fast", yarn.fast_rotations);
    yarn.slow_rotations = number("beta_slow", yarn.slow_rotations);
    yarn.truncate = config.flag(key("truncate"), true);
    if (!yarn.truncate) scaling["truncate"] = false;
    const auto weight = [&](const char* name) {
      const double given = config.non_negative(key(name), 0);
      if (given > 0) scaling[name] = given;
      return given;
    };
    const double rotated = weight("mscale");
    const double all = weight("mscale_all_dim");
    rotary.amplitude =
        number("attention_factor", rotated > 0 && all > 0 ? yarn_amplitude(rotary.factor, rotated) /
                                                                yarn_amplitude(rotary.factor, all)
                                                          : yarn_amplitude(rotary.factor));
  }

  void long_rope() const {
    RotaryPositions::LongRope& rope = rotary.long_rope.emplace();
    rope.original_positions = original_positions();
    rope.short_factors = config.factors(key("short_factor"), rotary.width / 2);
    rope.long_factors = config.factors(key("long_factor"), rotary.width / 2);
    for (const char* name : {"short_factor", "long_factor"}) {
      scaling[name] = config.value(key(name)).get<std::vector<double>>();
    }
    const double factor = std::max(1.0, stretch(rope.original_positions));
    rotary.amplitude = number(
        "attention_factor",
        std::sqrt(1 + std::log(factor) / std::log(std::max<double>(2, rope.original_positions))));
  }
};

int64_t read_rotated_width(Config& config, const RotaryKeys& key, int64_t head_width,
                           std::optional<double> fallback) {
  const std::string name = "partial_rotary_factor";
  const double share = config.positive(key(name, name), fallback.value_or(1));
  if (!fallback && share != 1) config.refuse(key(name, name), "only 1.0 is supported");
  const auto width = static_cast<int64_t>(static_cast<double>(head_width) * std::min(share, 2.0));
  if (width < 2 || width > head_width || width % 2 != 0) {
    config.refuse(key(name, name),
                  fmt::format("{} would turn {} of a head's {} columns; make that an even number "
                              "from 2 to all of them",
                              share, width, head_width));
  }
  if (fallback) config.set(name, share);
  return width;
}

}  // namespace

double yarn_amplitude(double factor, double weight) {
  return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
}

RotaryPositions read_rotary(Config& config, int64_t head_width, int64_t max_positions,
                            const RotaryDefaults& defaults) {
  const RotaryKeys key(config, defaults.table);
  RotaryPositions rotary;
  rotary.width = read_rotated_width(config, key, head_width, defaults.partial);
  rotary.theta = config.positive(key("rope_theta", "rope_theta"), defaults.theta);

  const std::string type_key = key("rope_type", key("type"));
  std::string type = config.text(type_key, "default");
  if (defaults.yarn_is_long_rope && (type == "yarn" || type == "su")) type = "longrope";
  nlohmann::json scaling;
  const ScalingReader read{config, key, max_positions, rotary, scaling};
  if (type == "linear") {
    read.linear();
  } else if (type == "llama3") {
    read.llama3();
  } else if (type == "yarn") {
    read.yarn();
  } else if (type == "longrope") {
    read.long_rope();
  } else if (type != "default") {
    config.refuse(type_key, fmt::format("\"{}\" is not supported; use default, linear, llama3, "
                                        "yarn or longrope",
                                        excerpt(type)));
  }
  // These place images among the positions, and leave text alone.
  for (const char* name : {"mrope_section", "mrope_interleaved"}) {
    if (config.has(key(name))) scaling[name] = config.value(key(name));
  }
  if (!scaling.is_null() || defaults.names_type) scaling["rope_type"] = type;
  config.erase("rope_parameters");
  config.set("rope_scaling", scaling);
  config.set("rope_theta", rotary.theta);
  return rotary;
}

}  // namespace actorpp
