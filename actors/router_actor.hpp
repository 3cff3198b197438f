#pragma once

#include "actors/directory.hpp"
#include "engine/payload.hpp"
#include "protocol/wire.hpp"

namespace actorpp::actors {

/// Carries envelopes to actors on other ranks. Spawn it detached, so that it never queues behind a
/// reduction.
class RouterActor final : public caf::event_based_actor {
 public:
  RouterActor(caf::actor_config& config, Transport* transport, const Directory* directory)
      : caf::event_based_actor(config), transport_(transport), directory_(directory) {}

  /// The way in needs no mailbox of its own.
  static Transport::Listener listener(const Directory& directory) {
    return [&directory](Parcel parcel) {
      std::string_view header = parcel.header;
      protocol::Envelope envelope = protocol::read_envelope(header);
      if (parcel.ready) envelope.sent_at = directory.now();  // it has only now set out
      envelope.payload = to_payload(std::move(parcel.values), std::move(parcel.ready));
      directory.forward(std::move(envelope));
    };
  }

  caf::behavior make_behavior() override {
    return {[this](const protocol::Envelope& envelope) {
      directory_->guard("sending", [&] {
        Cargo cargo = cargo_of(envelope.payload);
        Parcel parcel{.values = std::move(cargo.values),
                      .ready = std::move(cargo.ready),
                      .destination = directory_->device_of(envelope.to)};
        protocol::write_envelope(parcel.header, envelope);
        transport_->send(directory_->rank_of(envelope.to), std::move(parcel));
      });
    }};
  }

 private:
  Transport* transport_;
  const Directory* directory_;
};

}  // namespace actorpp::actors
