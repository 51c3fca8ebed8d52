// The fused product. Four loader warps bring x; every other warp decodes tiles and feeds them to the tensor cores.
// An Engine supplies the loading and the multiplying, and Jobs says what to multiply.
#pragma once

#include "cuda/epilogue.cuh"
#include "cuda/ring.cuh"
#include "cuda/runtime.cuh"
#include "cuda/tile_reader.cuh"

namespace bitfold::cuda {

template <class Jobs>
struct FusedParameters {
  PackView pack;
  plan::SharedLayout layout;
  Product io;
  float4* parts;
  typename Jobs::Parameters jobs;
};

// Walks a block's span of units for one warp.
template <class Jobs>
class TileCursor {
 public:
  __device__ __forceinline__ TileCursor(const Jobs& jobs, u32 row_warp, u32 team)
      : jobs_(jobs), row_warp_(row_warp), team_(team), left_(jobs.schedule().units_of(blockIdx.x)) {
    const u32 first = jobs.schedule().first_unit(blockIdx.x);
    job_ = first / jobs.schedule().job_units;
    unit_ = first - job_ * jobs.schedule().job_units;
    enter_job();
  }

  __device__ __forceinline__ TileId next() {
    const TileId id{left_ > 0 ? strip_ : kNoStrip, unit_ * jobs_.schedule().teams + team_};
    left_--;
    if (++unit_ == jobs_.schedule().job_units) {
      unit_ = 0;
      job_++;
      enter_job();
    }
    return id;
  }

 private:
  __device__ __forceinline__ void enter_job() {
    if (left_ <= 0) return;
    const Job job = jobs_[job_];
    strip_ = job.first_strip + row_warp_ < job.end_strip ? job.first_strip + row_warp_ : kNoStrip;
  }

  const Jobs& jobs_;
  u32 row_warp_, team_, job_, unit_, strip_ = kNoStrip;
  int left_;
};

// Calls visit(job, first unit, count) for each job that this block has a share in.
template <class Visit>
__device__ __forceinline__ void for_each_share(const plan::Schedule& schedule, Visit&& visit) {
  const u32 first = schedule.first_unit(blockIdx.x);
  u32 job = first / schedule.job_units, unit = first - job * schedule.job_units;
#pragma unroll 1
  for (u32 left = schedule.units_of(blockIdx.x); left > 0; job++, unit = 0) {
    const u32 count = min(left, schedule.job_units - unit);
    __builtin_assume(count > 0);
    visit(job, unit, count);
    left -= count;
  }
}

// The block's one barrier, which the two kinds of warp reach in different places.
__device__ __forceinline__ void meet() { asm volatile("barrier.sync 1;" ::: "memory"); }

template <int kLayout, class Engine, class Jobs>
__global__ void __launch_bounds__((plan::kLoaderWarps + Engine::kMostWarps) * 32, 1)
    fused_product(const __grid_constant__ FusedParameters<Jobs> p, const __grid_constant__ typename Engine::Source x) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  const u32 shared = shared_address(shared_bytes), warp = warp_index();
  release_dependents();
  const Jobs jobs(p.jobs, Engine::kTokens, shared + p.layout.routing, p.io);
  const plan::Schedule& schedule = jobs.schedule();
  if (schedule.units_of(blockIdx.x) == 0) return;
  Ring ring(shared, p.layout);
  TeamSum team_sum(shared, p.layout);

  if (warp < plan::kLoaderWarps) {
    Engine::become_loader(x);
    if (warp == 0) {
      ring.init(Engine::kFillers, schedule.row_warps * schedule.teams);
      team_sum.init(schedule.row_warps, schedule.teams);
      Engine::publish_barriers();
    }
    spread_table<kLayout>(p.pack, shared + p.layout.table);
    meet();
    if (!Engine::loads(warp)) return;
    wait_for_inputs();
    for_each_share(schedule, [&](u32 job_index, u32 first_unit, u32 count) {
      const Job job = jobs[job_index];
#pragma unroll 1
      for (u32 stage = 0; stage < count * plan::kUnitStages; stage++) {
        const u32 unit = first_unit + stage / plan::kUnitStages;
        ring.wait_drained();
        Engine::load(x, p.io, jobs, job,
                     unit * schedule.teams * kTileCols + stage % plan::kUnitStages * plan::kStageCols, ring);
        ring.advance();
      }
    });
    Engine::finish_loading();
  } else {
    Engine::become_decoder();
    const u32 decoder = warp - plan::kLoaderWarps;
    const u32 team = decoder / schedule.row_warps, row_warp = decoder - team * schedule.row_warps;
    TileCursor<Jobs> cursor(jobs, row_warp, team);
    const TileId first = cursor.next(), second = cursor.next();
    TileReader<kLayout> reader(p.pack, shared + p.layout.table, shared + p.layout.slots + decoder * 2 * p.layout.slot,
                               p.layout.slot, first, second);
    meet();
    for_each_share(schedule, [&](u32 job_index, u32, u32 count) {
      Engine engine(ring, team);
#pragma unroll 1
      for (u32 unit = 0; unit < count; unit++) {
        reader.read(cursor.next(), [&](int, int i, const u32(&pairs)[kPairs]) { engine.multiply(i, pairs); });
      }
      engine.finish();
      if constexpr (Engine::kTokens <= plan::kMostTeamTokens) {
        if (schedule.teams > 1) team_sum.gather(engine.sums, row_warp, schedule.row_warps, team, schedule.teams);
        if (team > 0) return;
      }
      wait_for_inputs();
      const Job job = jobs[job_index];
      if (!Jobs::kMaySplit || count == schedule.job_units) {
        store_results(engine.sums, p.io, jobs, job, job.first_strip + row_warp, 0);
      } else {
        store_part(engine.sums, p.parts + part_index(schedule, blockIdx.x, job_index, row_warp, Engine::kTokens),
                   job.tokens);
      }
    });
  }
}

template <class Engine, class Jobs>
void launch_fused(int layout, const FusedParameters<Jobs>& parameters, const typename Engine::Source& x,
                  const Launch& how) {
  launch(layout == BITFOLD_LAYOUT_COMPACT ? fused_product<BITFOLD_LAYOUT_COMPACT, Engine, Jobs>
                                          : fused_product<BITFOLD_LAYOUT_FAST, Engine, Jobs>,
         how, parameters, x);
}

// Each has a file of its own, so that they compile side by side and for different targets.
void launch_mma(const bitfold_matrix& matrix, int block_tokens, const FusedParameters<DenseJobs>& parameters,
                const Launch& how);
void launch_wgmma(const bitfold_matrix& matrix, int block_tokens, const FusedParameters<DenseJobs>& parameters,
                  const Launch& how);

}  // namespace bitfold::cuda
