#pragma once

#include <exception>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "actorpp/events.hpp"

// For a command line or a binding that reads input and reports results as the library does.
namespace actorpp {

struct Versions {
  std::string actorpp;
  std::string libtorch;
  std::string caf;
  std::string mpi;   // the library that is loaded, such as "MPICH 4.0.2"
  std::string nccl;  // empty in a build for the CPU alone
};
Versions versions();

/// An exception's message without LibTorch's backtrace. Out of memory says what to change.
std::string error_text(const std::exception& error);

/// Has `describe` word the exceptions of a binding's language, wherever the library catches one. It
/// returns nothing for any other. Call it before the first Runtime is made.
void describe_errors_with(std::optional<std::string> (*describe)(const std::exception&));

/// One line of JSON, with the keys of metrics.jsonl.
std::string event_json(const Event& event);

/// A decimal number as people and scripts type it, in the spelling that TOML, strtoll and
/// from_chars all read alike: " +08" is "8", and ".5" is "0.5". Empty if `typed` is no such number.
std::optional<std::string> plain_decimal(std::string_view typed);

/// The known name that `given` is most likely a typo for, ignoring case. Empty if none is close.
std::optional<std::string> nearest_name(std::string_view given,
                                        const std::vector<std::string>& known);

/// `text` on one line, and short enough for a message to quote.
std::string excerpt(std::string_view text);

}  // namespace actorpp
