#pragma once

#include <fmt/format.h>

#include <string>

#include "actorpp/error.hpp"

namespace actorpp::data {

/// What messages call a data file, and the places in it.
struct Origin {
  std::string name;
  bool has_rows = false;  // it is a table, whose rows were unpacked to a line each

  [[noreturn]] void refuse(int64_t line, const std::string& problem) const {
    throw InputError(fmt::format("{}:{}{}: {}", name, has_rows ? " row " : "", line, problem));
  }
};

}  // namespace actorpp::data
