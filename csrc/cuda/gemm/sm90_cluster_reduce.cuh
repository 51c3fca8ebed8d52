// Adds the parts of a split job through the shared memory of a cluster, which saves a second kernel.
#pragma once

#include "cuda/common/sm90_ptx.cuh"
#include "cuda/gemm/fused.cuh"

namespace bitfold::cuda {

// The blocks of a cluster each lay their sums out, and each adds up and stores a part of them all.
template <int kSums>
__device__ __forceinline__ void reduce_in_cluster(const float (&sums)[kSums], const Product& io, const DenseJobs& jobs,
                                                  u32 pool, u32 consumer, u32 job_index) {
  constexpr u32 kGroups = kSums / 4, kAtOnce = kGroups >= 12 ? 4 : kGroups >= 4 ? 2 : 1, kRuns = kGroups / kAtOnce;
  static_assert(kGroups % kAtOnce == 0);
  const plan::Schedule& schedule = jobs.schedule();
  const u32 consumers = schedule.row_warps * schedule.teams, lane_pool = pool + lane_index() * 16;
  const Job job = jobs[job_index];
  named_sync<kConsumersBarrier>(consumers * 32);  // the partial sums overwrite buffers that other warps may still read
  share_sums(sums, lane_pool + consumer * kSums * 128);
  cluster_arrive();
  wait_for_inputs();
  cluster_wait();
#pragma unroll 1
  for (u32 task = blockIdx.x % schedule.cluster + consumer * schedule.cluster; task < schedule.row_warps * kRuns;
       task += consumers * schedule.cluster) {
    const u32 row_warp = task / kRuns, token = task % kRuns * kAtOnce * 8;
    if (token >= job.tokens) continue;
    float total[4 * kAtOnce] = {};
#pragma unroll 4
    for (u32 part = 0, rank = 0, team = 0; part < schedule.cluster * schedule.teams; part++) {
      const u32 at = lane_pool + (team * schedule.row_warps + row_warp) * kSums * 128 + token * 64;
#pragma unroll
      for (u32 i = 0; i < kAtOnce; i++) add_four(total + 4 * i, load_from_block(rank, at + i * 512));
      if (++team == schedule.teams) team = 0, rank++;
    }
    store_results(total, io, jobs, job, job.first_strip + row_warp, token);
  }
  cluster_arrive_relaxed();  // a block's memory must outlast the others' reading
  cluster_wait();
}

}  // namespace bitfold::cuda
