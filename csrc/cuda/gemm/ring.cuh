// Buffers in shared memory that producer warps fill and consumer warps drain, in turn.
#pragma once

#include "cuda/common/ptx.cuh"
#include "plan/shared_layout.h"

namespace bitfold::cuda {

// One thread's position in a ring. Each buffer has a pair of barriers.
class Ring {
 public:
  __device__ __forceinline__ Ring(u32 first, u32 bytes, u32 count, u32 barriers)
      : first_(first), bytes_(bytes), count_(count), barriers_(barriers) {}

  // The ring of stages. In a stage, x has 128 bytes for each token, and 16-byte chunk c of token t lies at c ^ (t % 8).
  __device__ __forceinline__ Ring(u32 shared, const plan::SharedLayout& layout)
      : Ring(shared, layout.stage_bytes, layout.stages, shared + layout.barriers) {}

  // Called by one warp; a block-wide barrier must follow.
  __device__ __forceinline__ void init(u32 filling_threads, u32 draining_warps) const {
    if (lane_index() < count_) {
      barrier_init(barriers_ + lane_index() * plan::kBarrierPairBytes, filling_threads);
      barrier_init(barriers_ + lane_index() * plan::kBarrierPairBytes + plan::kBarrierBytes, 32 * draining_warps);
    }
  }

  __device__ __forceinline__ u32 data() const { return first_ + index_ * bytes_; }
  __device__ __forceinline__ u32 full_barrier() const { return barriers_ + index_ * plan::kBarrierPairBytes; }
  __device__ __forceinline__ u32 empty_barrier() const { return full_barrier() + plan::kBarrierBytes; }

  __device__ __forceinline__ u32 index() const { return index_; }
  __device__ __forceinline__ u32 phase() const { return phase_; }

  __device__ __forceinline__ void wait_full() const { barrier_wait(full_barrier(), phase_); }
  __device__ __forceinline__ void wait_empty() const { barrier_wait(empty_barrier(), phase_ ^ 1); }

  __device__ __forceinline__ void advance() {
    if (++index_ == count_) {
      index_ = 0;
      phase_ ^= 1;
    }
  }

 private:
  u32 first_, bytes_, count_, barriers_, index_ = 0, phase_ = 0;
};

}  // namespace bitfold::cuda
