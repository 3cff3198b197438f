#pragma once

#include <filesystem>
#include <functional>

#include "runtime/session.hpp"
#include "store/checkpoint.hpp"

namespace actorpp {

/// All ranks call it, and get what `find` returns on the first. The files that `find` checks are
/// divided among the ranks.
std::filesystem::path with_shared_checksums(
    const Session& session, const std::function<std::filesystem::path(const CheckFiles&)>& find);

}  // namespace actorpp
