// What the fused kernels have in common. In each, four producer warps fill shared memory, and the other warps feed the
// tensor cores. In all but sm80_wide_gemm those also decode.
#pragma once

#include "cuda/codec/pack_view.cuh"
#include "cuda/common/runtime.cuh"
#include "cuda/gemm/barriers.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/ring.cuh"

namespace bitfold::cuda {

template <class Jobs>
struct FusedParameters {
  PackView pack;
  plan::SharedLayout layout;
  Product io;
  float4* parts;
  typename Jobs::Parameters jobs;
};

// A consumer warp's place in the block.
struct WarpPlace {
  u32 team, row_warp;

  __device__ __forceinline__ WarpPlace(u32 team, u32 row_warp) : team(team), row_warp(row_warp) {}
  __device__ __forceinline__ WarpPlace(u32 consumer, const plan::Schedule& schedule)
      : team(consumer / schedule.row_warps), row_warp(consumer - team * schedule.row_warps) {}
};

// Walks a block's span of units for one warp. With `kRepeatsLast`, a warp beyond its job's rows takes the last strip
// again: an empty tile would send it, and the warps that keep in step with it, down the slow path.
template <class Jobs, bool kRepeatsLast = false>
class TileCursor {
 public:
  __device__ __forceinline__ TileCursor(const Jobs& jobs, WarpPlace place)
      : jobs_(jobs), row_warp_(place.row_warp), team_(place.team) {
    const plan::Portion portion = jobs.portion();
    job_ = portion.job;
    unit_ = portion.unit;
    left_ = portion.units;
    enter_job();
  }

  // The tokens of the next tile's job.
  __device__ __forceinline__ Job job() const { return {0, 0, 0, 0, first_token_, tokens_}; }

  __device__ __forceinline__ TileId next() {
    const TileId id{left_ > 0 ? strip_ : kNoStrip, unit_ * jobs_.schedule().teams + team_};
    left_--;
    if (++unit_ == jobs_.schedule().job_units) {
      unit_ = 0;
      job_ += jobs_.job_step();
      enter_job();
    }
    return id;
  }

 private:
  __device__ __forceinline__ void enter_job() {
    if (left_ <= 0) return;
    const Job job = jobs_[job_];
    strip_ = jobs_.strip(job, row_warp_);
    if (kRepeatsLast && strip_ == kNoStrip && job.end_strip) strip_ = job.end_strip - 1;
    first_token_ = job.first_token;
    tokens_ = job.tokens;
  }

  const Jobs& jobs_;
  u32 row_warp_, team_, job_, unit_, strip_ = kNoStrip, first_token_ = 0, tokens_ = 0;
  int left_;
};

// Calls visit(job, first unit, count) for each job that this block has a share in.
template <class Jobs, class Visit>
__device__ __forceinline__ void for_each_share(const Jobs& jobs, Visit&& visit) {
  const plan::Schedule& schedule = jobs.schedule();
  const plan::Portion portion = jobs.portion();
#pragma unroll 1
  for (u32 job = portion.job, unit = portion.unit, left = portion.units; left > 0; job += jobs.job_step(), unit = 0) {
    const u32 count = min(left, schedule.job_units - unit);
    __builtin_assume(count > 0);
    visit(job, unit, count);
    left -= count;
  }
}

// Calls visit(job, column) for each of the block's stages, with the first column of team 0's part, and end_share()
// after each share's last.
template <class Jobs, class Visit, class EndShare>
__device__ __forceinline__ void for_each_stage(const Jobs& jobs, Visit&& visit, EndShare&& end_share) {
  for_each_share(jobs, [&](u32 job_index, u32 first_unit, u32 count) {
    const Job job = jobs[job_index];
#pragma unroll 1
    for (u32 stage = 0; stage < count * plan::kUnitStages; stage++) {
      const u32 unit = first_unit + stage / plan::kUnitStages;
      visit(job, unit * jobs.schedule().teams * kTileCols + stage % plan::kUnitStages * plan::kStageCols);
    }
    end_share();
  });
}

// Leaves the sums of all teams in team 0.
template <int kRoute, int kSums>
__device__ __forceinline__ void gather_teams(float (&sums)[kSums], const plan::Schedule& schedule, TeamSum& team_sum,
                                             WarpPlace place) {
  if constexpr (plan::allows_teams(kRoute, 2 * kSums)) {
    if (schedule.teams > 1) team_sum.gather(sums, place.row_warp, schedule.row_warps, place.team, schedule.teams);
  }
}

// Ends team 0's share of a job: in y if it was the whole job, and otherwise in the workspace. The sums are those from
// `token` on, of the job's `block_tokens`.
template <bool kMayNormalise = false, int kSums, class Jobs>
__device__ __forceinline__ void finish_share(const float (&sums)[kSums], const FusedParameters<Jobs>& p,
                                             const Jobs& jobs, WarpPlace place, u32 job_index, u32 units, u32 token = 0,
                                             u32 block_tokens = 2 * kSums) {
  if (place.team > 0) return;
  const Job job = jobs[job_index];
  wait_for_inputs();
  if constexpr (Jobs::kMaySplit) {
    if (units != jobs.schedule().job_units) {
      float4* const part =
          p.parts + part_index(jobs, jobs.block(), job_index, place.row_warp, block_tokens) + token * 4;
      return store_part(sums, part, job.tokens - min(token, job.tokens), kMayNormalise && jobs.parts_by_token());
    }
  }
  store_results(sums, p.io, jobs, job, job.first_strip + place.row_warp, token);
}

inline Launch launch_of(const plan::Schedule& schedule, const plan::SharedLayout& layout, void* stream, bool overlap) {
  const u32 threads = (plan::kProducerWarps + schedule.row_warps * schedule.teams) * 32;
  return {schedule.thread_blocks(), threads, layout.bytes, stream, overlap, schedule.cluster << schedule.multicast};
}

// The product that is likely to run next, if it has any thread blocks.
struct NextProduct {
  PackView pack;
  DenseJobs::Parameters jobs;
  u32 step_bytes, block_tokens, thread_blocks, steps;
};

// Each has a file of its own, so that they compile side by side and for different targets.
void launch_sm80_gemm(const bitfold_matrix& matrix, int block_tokens, const FusedParameters<DenseJobs>& parameters,
                      const Launch& how);
void launch_sm90_gemm(const bitfold_matrix& matrix, int block_tokens, const FusedParameters<DenseJobs>& parameters,
                      const NextProduct& next, const Launch& how);
void launch_sm90_gated(const bitfold_matrix& matrix, int block_tokens, const FusedParameters<GatedJobs>& parameters,
                       const NextProduct& next, const Launch& how);
void launch_sm90_normed(const FusedParameters<DenseJobs>& parameters, int block_tokens, const ResidualNorm& norm,
                        const Launch& product);

}  // namespace bitfold::cuda
