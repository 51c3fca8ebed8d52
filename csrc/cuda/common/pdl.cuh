// Programmatic dependent launch (PDL) for the small kernels of a decode step, and the reduction that they share.
#pragma once

#include <utility>

#include "cuda/backend.h"
#include "cuda/common/ptx.cuh"
#include "cuda/common/runtime.cuh"

namespace bitfold::cuda {

// Call it before reading any input. Releasing before the wait lets the next GEMM prefetch its weights while this
// kernel and earlier ones still run.
__device__ __forceinline__ void release_then_wait() {
  release_dependents();
  wait_for_inputs();
}

template <class Kernel, class... Arguments>
void launch_with_pdl(Kernel kernel, int device, Launch how, const Arguments&... arguments) {
  const DeviceScope scope(device);
  how.overlap = may_overlap(device, 0);
  launch(kernel, how, arguments...);
}

// Calls `body` with the size of a head, as a constant.
template <class Body>
void with_head_size(int head_size, Body&& body) {
  with_value(std::integer_sequence<int, 64, 128, 256>(), head_size, body);
}

template <class T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

}  // namespace bitfold::cuda
