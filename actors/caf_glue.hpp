#pragma once

// Whatever differs among CAF's versions is here.
#include <caf/actor.hpp>
#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/allowed_unsafe_message_type.hpp>
#include <caf/event_based_actor.hpp>
#include <caf/send.hpp>

#include "protocol/messages.hpp"

// It never leaves the process as a CAF message, so it passes as a handle, with no serializer.
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(actorpp::protocol::Envelope)

namespace actorpp::actors {

/// What an actor sends itself to go on after a look at its mailbox.
using Continue = caf::tick_atom;

inline void deliver(const caf::actor& to, protocol::Envelope envelope) {
  caf::anon_send(to, std::move(envelope));
}

inline void poke(caf::event_based_actor& self) { self.send(&self, Continue::value); }

/// Only from within one of the actor's handlers.
inline bool has_mail(caf::event_based_actor& self) { return !self.mailbox().empty(); }

inline void dismiss(const caf::actor& actor) { caf::anon_send_exit(actor, caf::exit_reason::kill); }

/// The default, work stealing, polls when idle and takes a third of a core.
inline caf::actor_system_config& use_sleeping_scheduler(caf::actor_system_config& config,
                                                        size_t threads) {
  config.set("scheduler.policy", caf::atom("sharing"));
  config.set("scheduler.max-threads", threads);
  return config;
}

}  // namespace actorpp::actors
