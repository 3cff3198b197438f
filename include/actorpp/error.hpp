#pragma once

#include <stdexcept>

namespace actorpp {

/// A bad command line, topology or input file. The message says where, what was given and what to
/// change. The program exits with status 2.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A failure while running. The program exits with status 1.
class RunError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace actorpp
