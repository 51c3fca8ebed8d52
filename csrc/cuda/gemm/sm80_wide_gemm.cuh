// The fused product for every GPU from sm_80 on, at 256 tokens a block. A warp that multiplied only its own strip would
// read all of x from shared memory for it. So four producer warps decode into shared memory, two strips each, and bring
// x, and eight consumers each multiply four strips by 64 tokens. A stage is one step.
#pragma once

#include "cuda/codec/twin_reader.cuh"
#include "cuda/gemm/sm80_loads.cuh"

namespace bitfold::cuda {

constexpr u32 kFragmentBytes = kLanes * 16;

template <int kLayout, class Jobs>
__device__ __forceinline__ void produce_wide(const FusedParameters<Jobs>& p, const Jobs& jobs, u32 cols, bool x_aligned,
                                             u32 shared, u32 producer) {
  constexpr u32 kChunks = kStepCols / 8, kRowsAtOnce = kProducerThreads / kChunks;
  Ring ring(shared, p.layout);
  TileCursor<Jobs> cursor(jobs, {0, 2 * producer});
  Job next_job = cursor.job();
  TileId next = cursor.next();
  TwinReader<kLayout> reader(p.pack, shared + p.layout.table, shared + p.layout.slots + 2 * producer * p.layout.slot,
                             p.layout.slot, next);
  const u32 fragments = p.layout.planes + 4 * producer * kFragmentBytes + lane_index() * 16;
  const u32 row = (producer * kLanes + lane_index()) / kChunks, chunk = lane_index() % kChunks;
  const u32 x_at = opaque(x_place<kStepCols>(row, chunk));
  named_sync<kPrologueBarrier>(blockDim.x);
  wait_then_release();
#pragma unroll 1
  for (u32 units = jobs.portion().units; units > 0; units--) {
    const Job job = next_job;
    const u32 first_col = next.tile * kTileCols;
    next_job = cursor.job();
    next = cursor.next();
    // The producers set the pace, so the usual tile's copies have no branch: an absent token repeats the last one.
    const u16* rows[plan::kWideTokens / kRowsAtOnce];
#pragma unroll
    for (u32 i = 0; i < std::size(rows); i++) {
      const u32 token = job.first_token + min(row + i * kRowsAtOnce, job.tokens - 1);
      rows[i] = opaque(p.io.x + token * p.io.x_stride + (first_col + chunk * 8));
    }
    const bool whole = x_aligned && first_col + kTileCols <= cols;
    reader.read(next, whole, [&](auto ordinary, int step, const u32(&pairs)[2][kPairs], auto&& meanwhile) {
      meanwhile(0);
      ring.wait_empty();
      if constexpr (ordinary) {
#pragma unroll
        for (u32 i = 0; i < std::size(rows); i++) {
          copy_async_below<0>(ring.data() + x_at + i * kRowsAtOnce * kStepCols * 2, rows[i] + u32(step * kStepCols), 1);
        }
        barrier_arrive_after_copies(ring.full_barrier());
      } else {
        load_x<plan::kWideTokens, kStepCols>(p.io, cols, x_aligned, jobs, job, first_col + step * kStepCols, ring);
      }
#pragma unroll
      for (u32 i = 0; i < 4; i++) {
        const u32* four = pairs[i / 2] + i % 2 * 4;
        store_shared_x4(ring.data() + fragments + i * kFragmentBytes, {four[0], four[1], four[2], four[3]});
      }
      barrier_arrive(ring.full_barrier());
      ring.advance();
#pragma unroll
      for (int piece = 1; piece < TwinReader<kLayout>::kPieces; piece++) meanwhile(piece);
    });
  }
  commit_copies();
  wait_for_copies();
}

template <class Jobs>
__device__ __forceinline__ void consume_wide(const FusedParameters<Jobs>& p, const Jobs& jobs, u32 shared,
                                             u32 consumer) {
  constexpr u32 kStrips = 4, kTokens = 64;
  Ring ring(shared, p.layout);
  const u32 lane = lane_index(), first_strip = consumer % 2 * kStrips, first_token = consumer / 2 * kTokens;
  const u32 fragments = opaque(p.layout.planes + 2 * first_strip * kFragmentBytes + lane * 16);
  const u32 x_at = opaque(x_place<kStepCols>(first_token + lane % 8 + lane / 16 * 8, lane / 8 % 2));
  named_sync<kPrologueBarrier>(blockDim.x);
  for_each_share(jobs, [&](u32 job_index, u32, u32 units) {
    float sums[kStrips][kTokens / 2] = {};
#pragma unroll 1
    for (u32 steps = units * kTileSteps; steps > 0; steps--) {
      ring.wait_full();
#pragma unroll
      for (u32 fragment = 0; fragment < 2; fragment++) {
        u32 weights[kStrips][4];
#pragma unroll
        for (u32 strip = 0; strip < kStrips; strip++) {
          const uint4 four = load_shared_x4(ring.data() + fragments + (2 * strip + fragment) * kFragmentBytes);
          weights[strip][0] = four.x, weights[strip][1] = four.y, weights[strip][2] = four.z,
          weights[strip][3] = four.w;
        }
#pragma unroll
        for (u32 token = 0; token < kTokens; token += 16) {
          u32 x[4];
          load_matrices(x, ring.data() + (x_at ^ fragment * 32) + token * kStepCols * 2);
#pragma unroll
          for (u32 strip = 0; strip < kStrips; strip++) {
            mma(sums[strip] + token / 2, weights[strip], x[0], x[1]);
            mma(sums[strip] + token / 2 + 4, weights[strip], x[2], x[3]);
          }
        }
      }
      barrier_arrive_warp(ring.empty_barrier());
      ring.advance();
    }
#pragma unroll
    for (u32 strip = 0; strip < kStrips; strip++) {
      finish_share(sums[strip], p, jobs, {0, first_strip + strip}, job_index, units, first_token, plan::kWideTokens);
    }
  });
}

template <int kLayout, class Jobs>
__global__ void __launch_bounds__(kProducerThreads + plan::kWideStrips * 32, 1)
    sm80_wide_gemm(const __grid_constant__ FusedParameters<Jobs> p, u32 cols, bool x_aligned) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  const u32 shared = shared_address(shared_bytes), warp = warp_index();
  const Jobs jobs(p.jobs, blockIdx.x, plan::kWideTokens);
  if (warp < plan::kProducerWarps) {
    // Each thread arrives for its copies and for its stores.
    if (warp == 0) Ring(shared, p.layout).init(2 * kProducerThreads, plan::kWideStrips);
    produce_wide<kLayout>(p, jobs, cols, x_aligned, shared, warp);
  } else {
    spread_table<kLayout>(p.pack, shared + p.layout.table, (warp - plan::kProducerWarps) * 32 + lane_index(),
                          plan::kWideStrips * 32);
    consume_wide(p, jobs, shared, warp - plan::kProducerWarps);
  }
}

}  // namespace bitfold::cuda
