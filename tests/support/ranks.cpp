#define DOCTEST_CONFIG_IMPLEMENT
#include "tests/support/ranks.hpp"

#include <mpi.h>

#include <iostream>

#include "comm/local_transport.hpp"
#include "comm/mpi_transport.hpp"
#include "tests/support/tensor_test.hpp"

std::unique_ptr<actorpp::Transport> actorpp::testing::connect_ranks() {
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (ranks == 1) return std::make_unique<LocalTransport>();
  return make_mpi_transport(MPI_COMM_WORLD, 60, [](const std::string& text) {
    std::cerr << text << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  });
}

int main(int count, char** arguments) {
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  const int status = doctest::Context(count, arguments).run();
  MPI_Finalize();
  return status;
}
