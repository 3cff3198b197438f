#pragma once

#include <string_view>
#include <utility>

#include "comm/transport.hpp"
#include "engine/payload.hpp"
#include "protocol/wire.hpp"

// Carries envelopes between ranks. It has no mailbox or thread: waking one would cost more than
// sending does.
namespace actorpp::actors::router {

inline void send(Transport& transport, int rank, const protocol::Envelope& envelope,
                 at::Device destination) {
  Cargo cargo = cargo_of(envelope.payload);
  Parcel parcel{.values = std::move(cargo.values),
                .ready = std::move(cargo.ready),
                .destination = destination};
  protocol::write_envelope(parcel.header, envelope);
  transport.send(rank, std::move(parcel));
}

inline protocol::Envelope open(const Transport& transport, Parcel parcel) {
  std::string_view header = parcel.header;
  protocol::Envelope envelope = protocol::read_envelope(header);
  if (parcel.ready) envelope.sent_at = transport.now();  // it has only now set out
  envelope.payload = to_payload(std::move(parcel.values), std::move(parcel.ready));
  return envelope;
}

}  // namespace actorpp::actors::router
