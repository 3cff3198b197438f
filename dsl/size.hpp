#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace actorpp {

/// "80GB", "1.5 GiB", "512mb"; empty if `text` is no size.
std::optional<int64_t> parse_bytes(std::string_view text);

/// A text that `parse_bytes` reads back exactly.
std::string exact_bytes_text(int64_t bytes);

}  // namespace actorpp
