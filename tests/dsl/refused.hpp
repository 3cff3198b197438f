#pragma once

#include <doctest/doctest.h>

#include <string>
#include <vector>

#include "actorpp/topology.hpp"
#include "tests/support/scratch.hpp"

namespace actorpp::testing {

/// Checks that `text`, as t.toml, is refused in one short line that holds every part.
inline void check_refused(const std::string& text, const std::vector<std::string>& parts,
                          const std::vector<std::string>& overrides = {}) {
  const std::string message = refusal([&] { Topology::parse(text, "t.toml", overrides); });
  INFO(text.substr(0, 200), " gave: ", message);
  for (const std::string& part : parts) CHECK(message.find(part) != std::string::npos);
  CHECK(message.size() < 320);
  CHECK(message.find('\n') == std::string::npos);
}

}  // namespace actorpp::testing
