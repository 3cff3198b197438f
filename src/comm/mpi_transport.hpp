#pragma once

#include <mpi.h>

#include <functional>
#include <memory>
#include <string>

#include "comm/transport.hpp"

namespace actorpp {

/// Called when the job cannot end in order, as when a rank is lost. It should end the process.
using FatalHandler = std::function<void(const std::string& text)>;

/// Needs MPI_THREAD_SERIALIZED. Making and destroying it are collective; it delivers every parcel
/// before it goes. A rank that is silent for `timeout_seconds` is fatal.
std::unique_ptr<Transport> make_mpi_transport(MPI_Comm communicator, double timeout_seconds,
                                              FatalHandler fatal);

}  // namespace actorpp
