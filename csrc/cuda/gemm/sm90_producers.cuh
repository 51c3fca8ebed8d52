// Hopper's producer warps: one each for x, planes and sides. They drive TMA and do all the bookkeeping, which
// leaves the consumer warps' issue slots to decoding.
#pragma once

#include "cuda/gemm/sm90_staging.cuh"

namespace bitfold::cuda {

// The source of x's padding beyond the matrix's last step.
static __device__ uint4 zero_box[256 * plan::kStageCols * 2 / sizeof(uint4)];

// How many teams have a step at this column of team 0.
__device__ __forceinline__ u32 teams_within(u32 steps, u32 col, u32 teams) {
  return min(teams, ceil_div<u32>(max(0, int(steps - col / kStepCols)), kTileSteps));
}

// The ring of slots: a buffer has one for each consumer warp.
__device__ __forceinline__ Ring slot_ring(u32 shared, const plan::SharedLayout& layout, u32 consumers) {
  return {shared + layout.slots, consumers * layout.slot, 2,
          shared + layout.barriers + plan::kBarrierPairBytes * plan::kSlotBarriers};
}

// Called by one thread. Rows of absent tokens are left as they are. TMA gives zeros beyond a tensor's edges, but
// slowly, so boxes beyond the last column are never asked for.
template <int kTokens, class Jobs>
__device__ __forceinline__ void load_x(const CUtensorMap& map, const Jobs& jobs, u32 steps, Ring ring,
                                       u32 epilogue_stages) {
  constexpr u32 kTokenBytes = plan::kStageCols * 2;
  const u32 teams = jobs.schedule().teams, multicast = jobs.multicast();
  // With multicast, each block writes to both, so both must have emptied the stage.
  const auto claim = [&](u32 bytes) {
    ring.wait_empty();
    barrier_arrive_expecting(ring.full_barrier(), bytes);
    if (!multicast) return;
    barrier_arrive_in_block(jobs.rank() ^ 1, peer_empty_barrier(ring));
    barrier_wait(peer_empty_barrier(ring), ring.phase());
  };
  bool first = true;
  const auto load = [&](const Job& job, u32 col) {
    const u32 within = teams_within(steps, col, teams), tokens = jobs.x_boxes(job) * jobs.x_box();
    claim(teams * tokens * kTokenBytes);
    if (first) wait_then_release();
    first = false;
#pragma unroll 1
    for (u32 box = jobs.rank(); box < jobs.x_boxes(job); box += 1 + multicast) {
      const u32 to = ring.data() + box * jobs.x_box() * kTokenBytes,
                token = jobs.x_row(job.first_token) + box * jobs.x_box();
#pragma unroll 1
      for (u32 team = 0; team < within; team++) {
        if (multicast) {
          multicast_box(to + team * kTokens * kTokenBytes, map, col + team * kTileCols, token, ring.full_barrier());
        } else {
          copy_box(to + team * kTokens * kTokenBytes, map, col + team * kTileCols, token, ring.full_barrier(),
                   cache_policy(false));
        }
      }
    }
#pragma unroll 1
    for (u32 team = within; team < teams; team++) {
      copy_run(ring.data() + team * kTokens * kTokenBytes, zero_box, tokens * kTokenBytes, ring.full_barrier(),
               cache_policy(false));
    }
    ring.advance();
  };
  for_each_stage(jobs, load, [&] {
#pragma unroll 1
    for (u32 i = 0; i < epilogue_stages; i++, ring.advance()) claim(0);
  });
}

// Called by one thread. Filling the whole ring at once would delay the first sides and the first x by microseconds.
// `fast` makes that time up, but `compact` is bound by decoding. So `compact` waits for the first sides, and then
// issues the rest of the first fill at about the memory's bandwidth.
template <int kLayout, class Jobs>
__device__ __forceinline__ void load_planes(const CUtensorMap& map, const Jobs& jobs, u32 steps, Ring ring,
                                            const Ring& slots, const plan::SharedLayout& layout, u32 epilogue_stages) {
  constexpr u32 kStepElements = step_bytes(kLayout) / 8, kBytesACycle = 3000;
  const plan::Schedule& schedule = jobs.schedule();
  const u32 teams = schedule.teams, team_bytes = schedule.row_warps * 2 * step_bytes(kLayout);
  const u32 pause = gridDim.x * teams * team_bytes / kBytesACycle;
  const u64 policy = cache_policy(jobs.reads_weights_once());
  u32 asked = 0;
  const auto load = [&](const Job& job, u32 col) {
    const u32 within = teams_within(steps, col, teams);
    ring.wait_empty();
    barrier_arrive_expecting(ring.full_barrier(), within * team_bytes);
    const u32 start = clock();
#pragma unroll 1
    for (u32 team = 0; team < within; team++) {
      const u32 to = ring.data() + layout.planes + team * team_bytes;
      const u32 element = (col / kStepCols + team * kTileSteps) * kStepElements;
      copy_box(to, map, element, job.first_strip, ring.full_barrier(), policy);
      if (!jobs.gate_strips()) continue;
      copy_box(to + team_bytes / 2, map, element, job.first_strip + jobs.gate_strips(), ring.full_barrier(), policy);
    }
    ring.advance();
    if (kLayout == BITFOLD_LAYOUT_FAST) return;
    if (++asked == 2) slots.wait_full();
    while (asked > 1 && asked < layout.stages && u32(clock()) - start < pause) continue;
  };
  for_each_stage(jobs, load, [&] {
#pragma unroll 1
    for (u32 i = 0; i < epilogue_stages; i++, ring.advance()) {
      ring.wait_empty();
      barrier_arrive(ring.full_barrier());
    }
  });
}

// Prefetches into L2 the first tiles of the next GEMM, whose dependent loads then hit there. The planes' warp calls
// it after issuing all of its own loads.
__device__ __forceinline__ void prefetch_next(const NextProduct& next) {
  const PackView& pack = next.pack;
  const plan::Schedule& schedule = next.jobs.schedule;
  const u32 lane = lane_index();
  if (blockIdx.x == 0 && lane < kTableEntries / 32) prefetch_line(pack.table + lane * 32);
#pragma unroll 1
  for (u32 block = blockIdx.x; block < next.thread_blocks; block += gridDim.x) {
    const DenseJobs jobs(next.jobs, block, next.block_tokens);
    const Located tile = locate(pack, TileCursor<DenseJobs>(jobs, WarpPlace(lane, schedule)).next());
    if (lane >= schedule.row_warps * schedule.teams || tile.steps == 0) continue;
    const u32 from = __ldg(pack.offsets + tile.number) & ~3u, to = __ldg(pack.offsets + tile.number + 1);
    prefetch_line(pack.row_bytes + tile.strip * kStripRows);
    prefetch_bulk(pack.planes + u64(tile.first_step) * next.step_bytes, min(tile.steps, next.steps) * next.step_bytes);
    if (to > from) prefetch_bulk(pack.sides + from, round_up<u32>(to - from, 4) * 4);
  }
}

// Lane i serves consumer warp i. A tile descriptor holds the side's offset and words, and the tile's steps.
// A raw side is too large for a slot, so all but its first step goes only as far as L2.
template <int kLayout, class Jobs>
class SideProducer {
 public:
  // Asks for the first offsets, the start of the prologue's longest chain.
  __device__ __forceinline__ SideProducer(const PackView& pack, const Jobs& jobs)
      : pack_(pack), cursor_(jobs, WarpPlace(lane_index(), jobs.schedule())) {
    look_up();
  }

  __device__ __forceinline__ void run(Ring ring, u32 slot_bytes, u32 units, bool once) {
#pragma unroll 1
    for (; units > 0; units--) {
      const u32 slot = ring.data() + lane_index() * slot_bytes, words = to_ - from_;
      const bool raw = words == raw_side_words(kLayout, steps_);
      const u32* side = pack_.sides + (from_ & ~3u);
      const auto bytes_of = [&](u32 count) { return round_up<u32>((count + from_ % 4) * 4, 16); };
      const u32 side_bytes = words ? bytes_of(raw ? raw_side_words(kLayout, 1) : words) : 0;
      const u32 shift_bytes = pack_.flags & kColumnShifts ? steps_ * kStepCols : 0;
      ring.wait_empty();
      fence_async_proxy();
      store_shared_x4(slot, row_bytes_);
      store_shared_x4(slot + kStripRows, {from_, words, steps_, 0});
      barrier_arrive_expecting(ring.full_barrier(), side_bytes + shift_bytes);
      if (words) copy_run(slot + plan::kSlotSide, side, side_bytes, ring.full_barrier(), cache_policy(once));
      if (words && raw) prefetch_bulk(side, bytes_of(words));
      if (shift_bytes)
        copy_run(slot + pack_.slot_shifts, pack_.column_shifts + first_col_, shift_bytes, ring.full_barrier(),
                 cache_policy(false));
      ring.advance();
      look_up();
    }
  }

 private:
  __device__ __forceinline__ void look_up() {
    const TileId id = cursor_.next();
    const Located tile = locate(pack_, id);
    steps_ = tile.steps;
    first_col_ = id.tile * kTileCols;
    from_ = to_ = 0;
    if (steps_ == 0) return;
    from_ = __ldg(pack_.offsets + tile.number);
    to_ = __ldg(pack_.offsets + tile.number + 1);
    row_bytes_ = __ldg(reinterpret_cast<const uint4*>(pack_.row_bytes) + tile.strip);
  }

  const PackView& pack_;
  TileCursor<Jobs, true> cursor_;
  u32 from_, to_, steps_, first_col_;
  uint4 row_bytes_{};
};

}  // namespace bitfold::cuda
