// Every kernel, for each type of activations. scripts/compile_kernels.py and the emulator compile
// this file, each with its own ptx.cuh before it.
#include "ops/cuda/kernels/attention.cuh"
#include "ops/cuda/kernels/elementwise.cuh"
#include "ops/cuda/kernels/experts.cuh"
#include "ops/cuda/kernels/flat.cuh"
#include "ops/cuda/kernels/fp8.cuh"
#include "ops/cuda/kernels/nf4.cuh"
#include "ops/cuda/kernels/norm.cuh"
#include "ops/cuda/kernels/softmax.cuh"

namespace actorpp::ops::kernel {

#define ACTORPP_KERNELS(Arguments) \
  ACTORPP_KERNEL(Arguments, Float) \
  ACTORPP_KERNEL(Arguments, BFloat16) ACTORPP_KERNEL(Arguments, Half)

ACTORPP_KERNELS(NormForward)
ACTORPP_KERNELS(NormBackward)
ACTORPP_KERNELS(AddRows)
ACTORPP_KERNELS(Rotate)
ACTORPP_KERNELS(Activate)
ACTORPP_KERNELS(DropElements)
ACTORPP_KERNELS(Softmax)
ACTORPP_KERNELS(Reduce)
ACTORPP_KERNELS(AttentionForward)
ACTORPP_KERNELS(AttentionQueryBackward)
ACTORPP_KERNELS(AttentionKeyBackward)
ACTORPP_KERNELS(GroupedProduct)
ACTORPP_KERNELS(GroupedOuterProduct)
ACTORPP_KERNELS(MixRows)
ACTORPP_KERNELS(MixRowsBackward)
ACTORPP_KERNELS(DequantizeNf4)
ACTORPP_KERNEL(AdamW, BFloat16)
ACTORPP_KERNEL(AdamW, Half)
ACTORPP_KERNEL(CastToFp8, Float)
ACTORPP_KERNEL(CastToFp8, BFloat16)
ACTORPP_KERNEL(CastBlocksToFp8, BFloat16)

}  // namespace actorpp::ops::kernel
