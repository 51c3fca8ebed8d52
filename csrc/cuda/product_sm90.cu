// The fused product for Hopper. Everything arrives in shared memory by the copy engine, far ahead of its use.
#include <cudaTypedefs.h>

#include "cuda/cluster_sum.cuh"
#include "cuda/hopper_loaders.cuh"
#include "cuda/hopper_workers.cuh"

namespace bitfold::cuda {
namespace {

using Parameters = FusedParameters<DenseJobs>;

template <int kLayout, int kTokens>
__device__ __forceinline__ void decode_and_multiply(const Parameters& p, const DenseJobs& jobs, u32 shared,
                                                    u32 decoder) {
  const plan::Schedule& schedule = jobs.schedule();
  const u32 lane = lane_index(), decoders = schedule.row_warps * schedule.teams;
  spread_table<kLayout>(p.pack, shared + p.layout.table, decoder * 32 + lane, decoders * 32);
  const Seat seat(decoder, schedule);
  Ring stages(shared, p.layout), slots = slot_ring(shared, p.layout, decoders);
  TeamSum team_sum(shared, p.layout);
  TileDecoder<kLayout, SharedMemory> tile({opaque(shared + p.layout.table + lane * 4)}, lane, p.pack.flags);
  const StagePlanes<kLayout> planes(p.layout, decoder);
  meet();

  for_each_share(schedule, [&](u32 job_index, u32, u32 units) {
    Worker<kLayout, kTokens> worker(stages, planes, seat.team);
#pragma unroll 1
    for (u32 unit = 0; unit < units; unit++) {
      slots.wait_filled();
      const u32 slot = slots.data() + decoder * p.layout.slot;
      const uint4 notes = load_shared_x4(slot + kStripRows);
      tile.open(side_in_slot(slot, notes.x), notes.y, notes.z, load_shared_u16(slot + lane / 4 * 2));
      const auto run_tile = [&](const auto& rare) {
#pragma unroll 1
        for (int step = 0; step < kTileSteps; step += 2) worker.run_stage(tile, rare, step);
      };
      // Four warps must issue the very same wgmma.
      if (kTokens <= plan::kNarrowTokens ? tile.ordinary() : in_all_four_warps(tile.ordinary(), 4 + decoder / 4)) {
        run_tile(Ordinary{});
      } else {
        run_tile(RareFromNotes<kTokens>{p.pack, slot});
      }
      barrier_arrive_warp(slots.drained());
      slots.advance();
    }
    worker.finish();
    if (schedule.cluster > 1) {
      pool_sums(worker.product.sums, p.io, jobs, shared, decoder, job_index);
    } else {
      finish_share(worker.product.sums, p, jobs, team_sum, seat, job_index, units);
    }
  });
}

template <int kLayout, int kTokens>
__global__ void __launch_bounds__((plan::kLoaderWarps + plan::most_warps(BITFOLD_ROUTE_WGMMA, kTokens)) * 32, 1)
    hopper_product(const __grid_constant__ Parameters p, const __grid_constant__ TensorMaps maps) {
  constexpr int kMostWarps = plan::most_warps(BITFOLD_ROUTE_WGMMA, kTokens);
  constexpr bool kMovesRegisters = kTokens >= 64;
  extern __shared__ __align__(1024) u8 shared_bytes[];
  const u32 shared = shared_address(shared_bytes), warp = warp_index();
  const DenseJobs jobs(p.jobs);
  release_dependents();

  if (warp >= plan::kLoaderWarps) {
    if constexpr (kMovesRegisters) claim_registers<kMostWarps == 16 ? 112 : kMostWarps == 12 ? 160 : 232>();
    decode_and_multiply<kLayout, kTokens>(p, jobs, shared, warp - plan::kLoaderWarps);
  } else {
    if constexpr (kMovesRegisters) give_up_registers<32>();
    const plan::Schedule& schedule = jobs.schedule();
    const u32 decoders = schedule.row_warps * schedule.teams;
    const Ring stages(shared, p.layout), slots = slot_ring(shared, p.layout, decoders);
    // The loaders do not wait for the table.
    const auto meet_loaders = [] {
      asm volatile("barrier.sync 3, %0;" ::"n"(plan::kLoaderWarps * 32) : "memory");
      meet_without_waiting();
    };
    if (warp == 0) {
      SideLoader<kLayout> sides(p.pack, jobs);
      meet_loaders();
      if (lane_index() < decoders) sides.run(slots, p.layout.slot, schedule.units_of(blockIdx.x));
    } else if (warp == 1) {
      prefetch_map(maps.planes);
      meet_loaders();
      if (elect()) load_planes<kLayout>(maps.planes, jobs, p.pack.steps, stages, slots, p.layout);
    } else if (warp == 2) {
      prefetch_map(maps.x);
      meet_loaders();
      if (elect()) load_x<kTokens>(maps.x, jobs, p.pack.steps, stages);
    } else {
      stages.init(2, decoders);
      slots.init(decoders, decoders);
      TeamSum(shared, p.layout).init(schedule.row_warps, schedule.teams);
      fence_copy_engine();
      __syncwarp();
      meet_loaders();
    }
  }
}

CUtensorMap map_of(CUtensorMapDataType type, const void* data, u64 width, u64 height, u64 row_bytes, u32 box_width,
                   u32 box_height, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion) {
  static const auto encode = [] {  // looked up, so that the library loads without a driver
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    require(function, "the driver has no tensor maps; update it", BITFOLD_UNSUPPORTED_DEVICE);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t sizes[] = {width, height}, stride = row_bytes;
  const cuuint32_t box[] = {box_width, box_height}, every_element[] = {1, 1};
  CUtensorMap map;
  const CUresult result = encode(&map, type, 2, const_cast<void*>(data), sizes, &stride, box, every_element,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(result == CUDA_SUCCESS, "the driver refused an address or a stride", BITFOLD_CUDA_ERROR);
  return map;
}

}  // namespace

void launch_hopper(const bitfold_matrix& matrix, int block_tokens, const Parameters& p, const Launch& how) {
  const u64 step = step_bytes(matrix.layout), strip = p.pack.steps * step;
  const TensorMaps maps{
      map_of(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, p.io.x, matrix.cols, p.io.tokens, 2 * p.io.x_stride, plan::kStageCols,
             p.jobs.job_tokens, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
      map_of(CU_TENSOR_MAP_DATA_TYPE_UINT64, p.pack.planes, strip / 8, p.pack.strips, strip, 2 * step / 8,
             p.jobs.schedule.row_warps, CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE)};
  with_value(plan::WgmmaTokens(), block_tokens, [&](auto tokens) {
    launch(matrix.layout == BITFOLD_LAYOUT_COMPACT ? hopper_product<BITFOLD_LAYOUT_COMPACT, tokens.value>
                                                   : hopper_product<BITFOLD_LAYOUT_FAST, tokens.value>,
           how, p, maps);
  });
}

}  // namespace bitfold::cuda
