#pragma once

#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <mutex>

#include "device/device.hpp"
#include "device/graph_pool.hpp"
#include "device/launcher.hpp"
#include "device/nccl.hpp"

namespace actorpp::cuda {

std::unique_ptr<Device> make_gpu(int ordinal);
/// Its graphs are captured on `capturing`, which nothing else uses, and replayed on `replaying`.
std::unique_ptr<GraphPool> make_graph_pool(c10::cuda::CUDAStream replaying,
                                           c10::cuda::CUDAStream capturing);
std::unique_ptr<Nccl> make_nccl();
std::unique_ptr<Launcher> make_launcher();
bool cublas_has_block_scales(int capability);
bool multiply_with_cublas(const Gemm& gemm);

/// Held while any thread allocates to a graph pool on that GPU. LibTorch cannot free a pool
/// meanwhile, and it takes every recordStream for a part of the capture and later forgets it.
std::mutex& capture_mutex(c10::DeviceIndex ordinal);

/// For a stream that a GPU made.
cudaStream_t handle_of(Stream& stream);

}  // namespace actorpp::cuda
