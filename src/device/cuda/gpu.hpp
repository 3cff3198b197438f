#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "device/device.hpp"
#include "device/nccl.hpp"

namespace actorpp::cuda {

std::unique_ptr<Device> make_gpu(int ordinal);
std::unique_ptr<Nccl> make_nccl();

/// For a stream that a GPU made.
cudaStream_t handle_of(Stream& stream);

}  // namespace actorpp::cuda
