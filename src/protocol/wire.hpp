#pragma once

#include <string>
#include <string_view>

#include "protocol/messages.hpp"

namespace actorpp::protocol {

/// All of an envelope but its payload.
void write_envelope(std::string& out, const Envelope& envelope);
Envelope read_envelope(std::string_view& in);

}  // namespace actorpp::protocol
