// RMSNorm of a row that one thread block holds. A GEMM's fused norm and the norm on its own must round alike.
#pragma once

#include "cuda/common/bf16x8.cuh"
#include "cuda/common/pdl.cuh"

namespace bitfold::cuda {

__device__ __forceinline__ float plus_squares(float squares, const Bf16x8& values) {
#pragma unroll
  for (int c = 0; c < 8; c++) squares += values[c] * values[c];
  return squares;
}

// Called once by the whole block, with each thread's sum of squares. `of_warps` is shared memory, a float for each
// warp.
__device__ __forceinline__ float rms_scale(float squares, float width, float epsilon, float* of_warps) {
  squares = warp_sum(squares);
  if (lane_index() == 0) of_warps[threadIdx.x / kLanes] = squares;
  __syncthreads();
  return rsqrtf(warp_sum(lane_index() < blockDim.x / kLanes ? of_warps[lane_index()] : 0.f) / width + epsilon);
}

// Rounds before the weight too, as separate bf16 operations would.
__device__ __forceinline__ Bf16x8 normalised(const Bf16x8& values, float scale, const Bf16x8& weights) {
  const Bf16x8 scaled = Bf16x8::of([&](int c) { return values[c] * scale; });
  return Bf16x8::of([&](int c) { return weights[c] * scaled[c]; });
}

}  // namespace bitfold::cuda
