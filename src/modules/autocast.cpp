#include "modules/autocast.hpp"

#include <ATen/autocast_mode.h>

namespace actorpp::modules {
namespace {

constexpr std::array autocast_devices = {at::kCPU, at::kCUDA};

}  // namespace

Autocast::Autocast(c10::ScalarType type)
    : cached_before_(at::autocast::is_autocast_cache_enabled()) {
  // A cached cast would join two microbatches' graphs. Only vectors are fp32, so it saves little.
  at::autocast::set_autocast_cache_enabled(false);
  for (size_t index = 0; const at::DeviceType device : autocast_devices) {
    before_.at(index++) = {at::autocast::is_autocast_enabled(device),
                           at::autocast::get_autocast_dtype(device)};
    at::autocast::set_autocast_enabled(device, true);
    at::autocast::set_autocast_dtype(device, type);
  }
}

Autocast::~Autocast() {
  at::autocast::set_autocast_cache_enabled(cached_before_);
  for (size_t index = 0; index < before_.size(); ++index) {
    at::autocast::set_autocast_enabled(autocast_devices[index], before_[index].enabled);
    at::autocast::set_autocast_dtype(autocast_devices[index], before_[index].type);
  }
}

}  // namespace actorpp::modules
