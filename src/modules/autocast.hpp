#pragma once

#include <c10/core/ScalarType.h>

#include <array>

namespace actorpp::modules {

/// While it lives, this thread is under torch.autocast to `type`, on the CPU and on GPUs.
class Autocast {
 public:
  explicit Autocast(c10::ScalarType type);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  struct Setting {
    bool enabled = false;
    c10::ScalarType type = c10::kFloat;
  };
  std::array<Setting, 2> before_;
  bool cached_before_;
};

}  // namespace actorpp::modules
