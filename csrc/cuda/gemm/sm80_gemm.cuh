// The fused product for every GPU from sm_80 on, up to 128 tokens a block. The producers bring x with cp.async, and
// each consumer warp fetches its own tiles, mostly past shared memory, of which these GPUs have little.
#pragma once

#include "cuda/codec/tile_reader.cuh"
#include "cuda/gemm/sm80_accumulator.cuh"
#include "cuda/gemm/sm80_loads.cuh"
#include "cuda/gemm/sm80_wide_gemm.cuh"

namespace bitfold::cuda {

template <int kLayout, int kTokens, class Jobs>
__global__ void __launch_bounds__(kProducerThreads + plan::most_warps(BITFOLD_ROUTE_MMA, kTokens) * 32, 1)
    sm80_gemm(const __grid_constant__ FusedParameters<Jobs> p, u32 cols, bool x_aligned) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  const u32 shared = shared_address(shared_bytes), warp = warp_index();
  const Jobs jobs(p.jobs, blockIdx.x, kTokens, shared + p.layout.routing, p.io);
  const plan::Schedule& schedule = jobs.schedule();
  if (jobs.portion().units == 0) return;
  Ring ring(shared, p.layout);
  TeamSum team_sum(shared, p.layout);

  if (warp < plan::kProducerWarps) {
    if (warp == 0) {
      ring.init(kProducerThreads, schedule.row_warps * schedule.teams);
      team_sum.init(schedule.row_warps, schedule.teams);
    }
    spread_table<kLayout>(p.pack, shared + p.layout.table, threadIdx.x, kProducerThreads);
    named_sync<kPrologueBarrier>(blockDim.x);
    wait_then_release();
    for_each_stage(
        jobs,
        [&](const Job& job, u32 col) {
          ring.wait_empty();
          load_x<kTokens, plan::kStageCols>(p.io, cols, x_aligned, jobs, job, col, ring);
          ring.advance();
        },
        [] {});
    commit_copies();
    wait_for_copies();
    return;
  }

  const u32 consumer = warp - plan::kProducerWarps;
  const WarpPlace place(consumer, schedule);
  TileCursor<Jobs> cursor(jobs, place);
  const TileId first = cursor.next(), second = cursor.next();
  TileReader<kLayout, true> reader(p.pack, shared + p.layout.table,
                                   shared + p.layout.slots + consumer * 2 * p.layout.slot, p.layout.slot, first,
                                   second);
  named_sync<kPrologueBarrier>(blockDim.x);
  for_each_share(jobs, [&](u32 job_index, u32, u32 units) {
    MmaAccumulator<kTokens> product(place.team);
#pragma unroll 1
    for (u32 unit = 0; unit < units; unit++) {
      reader.read(cursor.next(), [&](int, int step, const u32(&pairs)[kPairs]) {
        if (step == 0) ring.wait_full();
        product.multiply(ring.data(), step, pairs);
        if (step == 0) return;
        barrier_arrive_warp(ring.empty_barrier());
        ring.advance();
      });
    }
    gather_teams<BITFOLD_ROUTE_MMA>(product.sums, schedule, team_sum, place);
    finish_share(product.sums, p, jobs, place, job_index, units);
  });
}

template <int kTokens, class Jobs>
void launch_sm80_gemm(const bitfold_matrix& matrix, const FusedParameters<Jobs>& parameters, bool x_aligned,
                      const Launch& how) {
  constexpr int kCompact = BITFOLD_LAYOUT_COMPACT, kFast = BITFOLD_LAYOUT_FAST;
  if constexpr (plan::is_wide(BITFOLD_ROUTE_MMA, kTokens)) {
    launch(matrix.layout == kCompact ? sm80_wide_gemm<kCompact, Jobs> : sm80_wide_gemm<kFast, Jobs>, how, parameters,
           u32(matrix.cols), x_aligned);
  } else {
    launch(matrix.layout == kCompact ? sm80_gemm<kCompact, kTokens, Jobs> : sm80_gemm<kFast, kTokens, Jobs>, how,
           parameters, u32(matrix.cols), x_aligned);
  }
}

}  // namespace bitfold::cuda
