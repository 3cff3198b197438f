#pragma once

#include <functional>

#include "protocol/messages.hpp"

namespace actorpp::protocol {

/// What a reduction does to payloads.
class Arithmetic {
 public:
  /// A number that a device may still be working out. All are read after the order's last sum,
  /// and the gradients are final once they have been.
  using Reading = std::function<double()>;

  virtual ~Arithmetic() = default;
  /// A view of part `index` of `count`, which may be empty.
  virtual Payload shard(const Payload& whole, int index, int count) const = 0;
  virtual void add(const Payload& to, const Payload& addend) const = 0;
  virtual void keep_larger(const Payload& to, const Payload& other) const = 0;
  virtual void copy(const Payload& to, const Payload& from) const = 0;
  virtual Reading sum_of_squares(const Payload& values) const = 0;

  // Where a device works behind the host. Elsewhere these do nothing.

  /// A payload with no values, which is ready once the device has done all work so far.
  virtual Payload completion() const { return nullptr; }
  /// Later work comes after another worker's `completion`.
  virtual void await(const Payload& /*completion*/) const {}
  /// With any offloaded values copied to the device.
  virtual Payload on_device(const Payload& values) const { return values; }
};

}  // namespace actorpp::protocol
