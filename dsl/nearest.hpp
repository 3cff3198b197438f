#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Helps messages about names that users type.
namespace actorpp {

/// The known name that `given` is most likely a slip for, whatever its letter case. Empty if none
/// is close.
std::optional<std::string> nearest_name(std::string_view given,
                                        const std::vector<std::string>& known);

/// Changes ASCII letters only.
std::string lower_case(std::string_view text);

/// `text` on one line and cut to a length that a message can quote.
std::string excerpt(std::string_view text);

}  // namespace actorpp
