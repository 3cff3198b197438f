#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "device/device.hpp"
#include "device/launcher.hpp"
#include "device/nccl.hpp"

namespace actorpp::cuda {

std::unique_ptr<Device> make_gpu(int ordinal);
std::unique_ptr<Nccl> make_nccl();
std::unique_ptr<Launcher> make_launcher();
bool multiply_with_cublas(const Gemm& gemm);

/// For a stream that a GPU made.
cudaStream_t handle_of(Stream& stream);

}  // namespace actorpp::cuda
