// The ring of x slices that loader warps fill and decoding warps drain.
#pragma once

#include "cuda/ptx.cuh"
#include "plan/shared_layout.h"

namespace bitfold::cuda {

// One thread's position in the ring. A stage holds 64 columns for each team: 128 bytes a token, in which 16-byte
// chunk c of token t lies at c ^ (t % 8).
class Ring {
 public:
  __device__ __forceinline__ Ring(u32 shared, const plan::SharedLayout& layout)
      : shared_(shared), barriers_(shared + layout.barriers), layout_(layout) {}

  // Called by one warp; a block-wide barrier must follow.
  __device__ __forceinline__ void init(u32 fillers, u32 drainers) const {
    if (lane_index() < layout_.stages) {
      barrier_init(barriers_ + lane_index() * 16, fillers);
      barrier_init(barriers_ + lane_index() * 16 + 8, drainers);
    }
  }

  __device__ __forceinline__ u32 data() const { return shared_ + stage_ * layout_.stage_bytes; }
  __device__ __forceinline__ u32 filled() const { return barriers_ + stage_ * 16; }
  __device__ __forceinline__ u32 drained() const { return filled() + 8; }

  __device__ __forceinline__ void wait_filled() const { barrier_wait(filled(), lap_); }
  __device__ __forceinline__ void wait_drained() const { barrier_wait(drained(), lap_ ^ 1); }

  __device__ __forceinline__ void advance() {
    if (++stage_ == layout_.stages) {
      stage_ = 0;
      lap_ ^= 1;
    }
  }

 private:
  u32 shared_, barriers_, stage_ = 0, lap_ = 0;
  const plan::SharedLayout& layout_;
};

}  // namespace bitfold::cuda
