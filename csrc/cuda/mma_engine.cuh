// The engine for every GPU from sm_80 on: cp.async brings x, and mma.sync multiplies.
#pragma once

#include "cuda/jobs.cuh"
#include "cuda/ring.cuh"

namespace bitfold::cuda {

template <int kBlockTokens>
class MmaEngine {
 public:
  static constexpr int kTokens = kBlockTokens;
  static constexpr int kMostWarps = plan::most_warps(BITFOLD_ROUTE_MMA, kTokens);
  static constexpr int kFillers = plan::kLoaderWarps * 32;

  struct Source {
    u32 cols;
    bool aligned;
  };

  __device__ __forceinline__ static void become_loader(const Source&) {}
  __device__ __forceinline__ static void become_decoder() {}
  __device__ __forceinline__ static void publish_barriers() {}
  __device__ __forceinline__ static bool loads(u32) { return true; }
  __device__ __forceinline__ static void finish_loading() { asm volatile("cp.async.wait_all;" ::: "memory"); }

  // Rows of absent tokens are left as they are: they reach only sums that nobody stores.
  template <class Jobs>
  __device__ __forceinline__ static void load(const Source& source, const Product& io, const Jobs& jobs, const Job& job,
                                              u32 first_col, const Ring& ring) {
    const u32 chunk = threadIdx.x % 8;
#pragma unroll 1
    for (u32 row = threadIdx.x / 8; row < jobs.schedule().teams * kTokens; row += kFillers / 8) {
      const u32 token = row % kTokens, col = first_col + row / kTokens * kTileCols + chunk * 8;
      if (token >= job.tokens) continue;
      const u32 present = col < source.cols ? min(source.cols - col, 8) : 0;
      const u16* from = io.x + jobs.x_row(job.first_token + token) * io.x_stride + (present ? col : 0);
      const u32 to = ring.data() + row * 128 + (chunk ^ row % 8) * 16;
      if (source.aligned) {
        copy_async(to, from, present * 2);
      } else {
        const auto pair = [&](u32 i) {
          return (i < present ? from[i] : 0u) | (i + 1 < present ? from[i + 1] : 0u) << 16;
        };
        store_shared_x4(to, {pair(0), pair(2), pair(4), pair(6)});
      }
    }
    if (source.aligned) {
      barrier_arrive_after_copies(ring.filled());
    } else {
      barrier_arrive(ring.filled());
    }
  }

  __device__ __forceinline__ MmaEngine(Ring& ring, u32 team)
      : ring_(ring), row_((team * kTokens + lane_index() % 8) * 128 + (lane_index() / 8 ^ lane_index() % 8) * 16) {}

  // `step` is 0 or 1, within the stage.
  __device__ __forceinline__ void multiply(int step, const u32 (&pairs)[kPairs]) {
    if (step == 0) ring_.wait_filled();
    const u32 row = ring_.data() + (row_ ^ step * 64);
#pragma unroll
    for (int group = 0; group < kTokens / 8; group++) {
      u32 x[4];
      load_matrices(x, row + group * 1024);
      mma(sums + 4 * group, pairs, x[0], x[1]);
      mma(sums + 4 * group, pairs + 4, x[2], x[3]);
    }
    if (step == 1) {
      barrier_arrive_warp(ring_.drained());
      ring_.advance();
    }
  }

  __device__ __forceinline__ void finish() {}

  float sums[kTokens / 2] = {};

 private:
  Ring& ring_;
  u32 row_;
};

}  // namespace bitfold::cuda
