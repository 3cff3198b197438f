#include <fmt/format.h>

#include <string_view>

#include "actorpp/schedule.hpp"

namespace actorpp {

std::string to_string(const Action& action) {
  constexpr std::string_view letters = "FIWB";
  return fmt::format("{}{}{}", action.piece, letters.at(static_cast<size_t>(action.kind)),
                     action.microbatch);
}

}  // namespace actorpp
