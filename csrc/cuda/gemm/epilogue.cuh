// From a warp's fp32 sums to y. For each eight tokens a lane has four sums: rows 2g and 2g + 1 of the strip, g being
// lane / 4, for tokens 2t and 2t + 1, t being lane % 4.
#pragma once

#include "cuda/common/ptx.cuh"
#include "plan/jobs.h"

namespace bitfold::cuda {

using plan::DenseJobs;
using plan::GatedJobs;
using plan::Job;

// Adds the bias, rounds once and writes y. `token` counts within the job.
template <int kSums, class Jobs>
__device__ __forceinline__ void store_results(const float (&sums)[kSums], const Product& io, const Jobs& jobs,
                                              const Job& job, u32 strip, u32 token) {
  const u32 row = strip * kStripRows + lane_index() / 4 * 2, column = row - job.first_row;
  const bool even = column < job.rows, odd = column + 1 < job.rows;  // wraps around before the first row
  const float even_bias = io.bias && even ? bf16_to_float(io.bias[row]) : 0;
  const float odd_bias = io.bias && odd ? bf16_to_float(io.bias[row + 1]) : 0;
  u16* const y = io.y + int(column);
  const bool paired = even && odd && (reinterpret_cast<uintptr_t>(y) | io.y_stride * 2) % 4 == 0;
  const u32 first = token + lane_index() % 4 * 2, y_row = jobs.y_row(job.first_token + first);
  u16* const start = y + y_row * io.y_stride;
  const auto each_token = [&](auto store) {
#pragma unroll
    for (int i = 0; i < kSums / 2; i++) {
      const int ahead = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
      const int rows_on =
          jobs.y_row(job.first_token + first + ahead) - y_row;  // a constant, unless tokens are gathered
      store(start + rows_on * io.y_stride, round_to_pair(sums[at] + even_bias, sums[at + 2] + odd_bias),
            ahead < int(job.tokens - first));
    }
  };
  if (paired) {
    each_token([](u16* to, u32 pair, bool present) { store_if(to, pair, present); });
  } else if (even || odd) {
    each_token([=](u16* to, u32 pair, bool present) {
      store_if(to, u16(pair), present && even);
      store_if(to + 1, u16(pair >> 16), present && odd);
    });
  }
}

// Where a warp's sums lie in the workspace, in fours. Each eight tokens have a warp's worth.
__device__ __forceinline__ u32 part_index(const DenseJobs& jobs, u32 block, u32 job, u32 row_warp, u32 block_tokens) {
  const plan::Schedule& schedule = jobs.schedule();
  const u32 place = (schedule.place(block, job) << jobs.multicast()) + jobs.rank();
  return (place * schedule.row_warps + row_warp) * block_tokens * 4;
}

// In the order of the lanes, which is the fastest to write, or else with each token's sixteen rows together. Rows 4 to
// 7 then change places with 8 to 11, so that two readers of eight rows take whole sectors.
template <int kSums>
__device__ __forceinline__ void store_part(const float (&sums)[kSums], float4* part, u32 tokens, bool by_token) {
  const u32 lane = lane_index(), token = lane % 4 * 2;
  if (by_token) {
    float2* const rows =
        reinterpret_cast<float2*>(part) + token * 8 + (lane / 4 % 2 | lane / 16 * 2 | lane / 8 % 2 * 4);
#pragma unroll
    for (int i = 0; i < kSums / 2; i++) {
      const int ahead = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
      if (token + ahead < tokens) rows[ahead * 8] = {sums[at], sums[at + 2]};
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kSums; i += 4) {
    if (2 * i + token < tokens) part[lane + i * 8] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  }
}

// A warp's sums in shared memory take 512 bytes for each eight tokens. `at` is the lane's first.
template <int kSums>
__device__ __forceinline__ void share_sums(const float (&sums)[kSums], u32 at) {
#pragma unroll
  for (int i = 0; i < kSums; i += 4) {
    store_shared_x4(at + i * 128, {__float_as_uint(sums[i]), __float_as_uint(sums[i + 1]), __float_as_uint(sums[i + 2]),
                                   __float_as_uint(sums[i + 3])});
  }
}

__device__ __forceinline__ void add_four(float* sums, float4 more) {
  sums[0] += more.x;
  sums[1] += more.y;
  sums[2] += more.z;
  sums[3] += more.w;
}

// Gathers the sums of all teams in team 0, in a fixed order. The others go on to their next job without waiting.
class TeamSum {
 public:
  __device__ __forceinline__ TeamSum(u32 shared, const plan::SharedLayout& layout)
      : sums_(shared + layout.sums),
        full_barrier_(shared + layout.barriers + plan::kBarrierPairBytes * plan::kTeamBarriers) {}

  // Called by one warp; a block-wide barrier must follow.
  __device__ __forceinline__ void init(u32 row_warps, u32 teams) const {
    if (lane_index() == 0 && teams > 1) {
      barrier_init(full_barrier_, 32 * row_warps * (teams - 1));
      barrier_init(empty_barrier(), 32 * row_warps);
    }
  }

  template <int kSums>
  __device__ __forceinline__ void gather(float (&sums)[kSums], u32 row_warp, u32 row_warps, u32 team, u32 teams) {
    const auto place = [&](u32 from) {
      return sums_ + ((from - 1) * row_warps + row_warp) * kSums * 128 + lane_index() * 16;
    };
    if (team > 0) {
      barrier_wait(empty_barrier(), phase_ ^ 1);
      share_sums(sums, place(team));
      barrier_arrive_warp(full_barrier_);
    } else {
      barrier_wait(full_barrier_, phase_);
#pragma unroll(kSums <= 8 ? 4 : 1)
      for (u32 from = 1; from < teams; from++) {
#pragma unroll
        for (int i = 0; i < kSums; i += 4) {
          const uint4 theirs = load_shared_x4(place(from) + i * 128);
          add_four(sums + i, {__uint_as_float(theirs.x), __uint_as_float(theirs.y), __uint_as_float(theirs.z),
                              __uint_as_float(theirs.w)});
        }
      }
      barrier_arrive_warp(empty_barrier());
    }
    phase_ ^= 1;
  }

 private:
  __device__ __forceinline__ u32 empty_barrier() const { return full_barrier_ + plan::kBarrierBytes; }

  u32 sums_, full_barrier_, phase_ = 0;
};

}  // namespace bitfold::cuda
