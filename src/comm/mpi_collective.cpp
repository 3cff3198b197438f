#include "comm/mpi_collective.hpp"

#include <algorithm>
#include <limits>

#include "actorpp/error.hpp"
#include "comm/mpi_calls.hpp"

namespace actorpp {

MpiCollective::MpiCollective(const NativeCall& native, MPI_Comm communicator)
    : output_(native.output), input_(native.call.input), buffer_(output_) {
  if (std::max(input_.numel(), output_.numel()) > std::numeric_limits<int>::max()) {
    throw InputError(
        R"(MPI's collectives take at most 2^31 - 1 elements; set parallel.collectives = "ordered")");
  }
  for (const auto [first, count] : native.element_shards) {
    offsets_.push_back(static_cast<int>(first));
    counts_.push_back(static_cast<int>(count));
  }
  const auto type_of = [](const at::Tensor& tensor) {
    if (tensor.itemsize() <= 2) return tensor.itemsize() == 2 ? MPI_UINT16_T : MPI_BYTE;
    return tensor.scalar_type() == at::kDouble ? MPI_DOUBLE : MPI_FLOAT;
  };
  if (native.call.kind == CollectiveKind::AllGather) {
    check_mpi(MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, buffer_.data_ptr(),
                              counts_.data(), offsets_.data(), type_of(buffer_), communicator,
                              &request_));
    return;
  }
  // MPI cannot add 16-bit numbers, and its reduce-scatter cannot write to a shard of its input.
  const bool scatters = native.call.kind == CollectiveKind::ReduceScatter;
  input_ = input_.to(at::promoteTypes(input_.scalar_type(), at::kFloat));
  if (scatters || input_.dtype() != output_.dtype()) buffer_ = input_.new_empty(output_.sizes());
  const void* input = buffer_.is_same(input_) ? MPI_IN_PLACE : input_.const_data_ptr();
  MPI_Op op = native.call.op == ReduceOp::Max ? MPI_MAX : MPI_SUM;
  check_mpi(scatters ? MPI_Ireduce_scatter(input, buffer_.data_ptr(), counts_.data(),
                                           type_of(buffer_), op, communicator, &request_)
                     : MPI_Iallreduce(input, buffer_.data_ptr(), static_cast<int>(buffer_.numel()),
                                      type_of(buffer_), op, communicator, &request_));
}

bool MpiCollective::test() {
  int done = 0;
  check_mpi(MPI_Test(&request_, &done, MPI_STATUS_IGNORE));
  if (done != 0 && !buffer_.is_same(output_)) output_.copy_(buffer_);
  return done != 0;
}

}  // namespace actorpp
