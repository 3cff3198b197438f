#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "actorpp/values.hpp"

namespace actorpp {

/// What the device transport puts before a parcel's own header.
struct Waybill {
  enum class Route : uint8_t {
    Host,   // every value is in the parcel
    Link,   // the values on a device follow over `link`
    Grant,  // no parcel: the answer to a Link's proposal
  };
  struct Item {
    std::string name;
    bool carries_gradient = false;
    bool on_device = false;
    at::ScalarType type = at::kFloat;
    std::vector<int64_t> sizes;
  };

  Route route = Route::Host;
  int source = 0;
  int link = 0;
  int64_t proposal = 0;
  int64_t granted = 0;
  at::DeviceType device_type = at::kCPU;  // the destination's
  at::DeviceIndex device_index = -1;
  std::vector<Item> items;  // none if no value is on a device

  at::Device destination() const { return {device_type, device_index}; }
};

inline auto fields(Waybill::Item& item) {
  auto& [name, carries_gradient, on_device, type, sizes] = item;
  return std::tie(name, carries_gradient, on_device, type, sizes);
}

inline auto fields(Waybill& waybill) {
  auto& [route, source, link, proposal, granted, device_type, device_index, items] = waybill;
  return std::tie(route, source, link, proposal, granted, device_type, device_index, items);
}

}  // namespace actorpp
