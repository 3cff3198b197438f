#pragma once

// The one public header that needs MPI. With it, a Runtime takes an MPI_Comm, which it duplicates.
#include <mpi.h>

#include "actorpp/runtime.hpp"

namespace actorpp {

template <>
inline constexpr bool is_mpi_communicator<MPI_Comm> = true;

}  // namespace actorpp
