// Runs a planned product: the fused kernel, then the sum of the jobs that it split.
#include "cuda/backend.h"
#include "cuda/codec/plain.h"
#include "cuda/gemm/fused.cuh"

namespace bitfold::cuda {
namespace {

constexpr int kAddWarps = 4;

// A warp adds kGroups runs of eight tokens for one strip, in the order of the blocks. With one run it needs so few
// registers that it can wait beside the fused kernel.
template <int kGroups>
__global__ void __launch_bounds__(kAddWarps * 32, kGroups == 1 ? 12 : 4)
    add_parts(const __grid_constant__ DenseJobs::Parameters parameters, const __grid_constant__ Product io,
              const float4* parts, u32 block_tokens) {
  release_dependents();
  const DenseJobs jobs(parameters, blockIdx.z, block_tokens);
  const plan::Schedule& schedule = jobs.schedule();
  const u32 task = blockIdx.y * kAddWarps + threadIdx.x / 32;
  const u32 row_warp = task % schedule.row_warps, token = task / schedule.row_warps * kGroups * 8;
  u32 job_index;
  const bool split = schedule.split_job(blockIdx.x, job_index);
  const Job job = jobs[job_index];
  const u32 first = schedule.first_block_of(job_index), last = schedule.last_block_of(job_index);
  wait_for_inputs();
  if (!split || token >= job.tokens) return;

  float sums[kGroups * 4] = {};
#pragma unroll 4
  for (u32 block = first; block <= last; block++) {
    const float4* part = parts + part_index(jobs, block, job_index, row_warp, block_tokens) + token * 4 + lane_index();
#pragma unroll
    for (int i = 0; i < kGroups; i++) {
      const float4 theirs = token + i * 8 + lane_index() % 4 * 2 < job.tokens ? __ldcg(part + i * 32) : float4{};
      add_four(sums + 4 * i, theirs);
    }
  }
  store_results(sums, io, jobs, job, job.first_strip + row_warp, token);
}

NextProduct next_product(const plan::Next& next, i64 tokens) {
  const auto& [matrix, plan] = next;
  if (!matrix) return {};
  const plan::Schedule& schedule = plan.schedule;
  // Of each warp's first tile. A kernel does not end before its prefetches do, and only `compact` leaves memory idle
  // for long enough to hide a whole tile's.
  const u32 steps = matrix->layout == BITFOLD_LAYOUT_COMPACT ? kTileSteps : 3;
  return {PackView(*matrix),
          {schedule, u32(matrix->rows), u32(tokens), u32(plan.block_tokens)},
          u32(step_bytes(matrix->layout)),
          u32(plan.block_tokens),
          schedule.thread_blocks(),
          steps};
}

template <class Jobs>
FusedParameters<Jobs> parameters_of(const bitfold_matrix& matrix, const Product& io, const plan::Plan& plan,
                                    const bitfold_context& context) {
  return {PackView(matrix),
          plan::SharedLayout(matrix, plan.route, plan.block_tokens, plan.schedule, plan.stages, false),
          io,
          static_cast<float4*>(context.workspace),
          {plan.schedule, u32(matrix.rows), u32(io.tokens), u32(plan.block_tokens)}};
}

}  // namespace

void product(const bitfold_matrix& matrix, const Product& io, const plan::Plan& plan, const plan::Next& next, u32 flags,
             const bitfold_context& context) {
  const DeviceScope scope(matrix.device);
  if (plan.route == BITFOLD_ROUTE_PLAIN) return plain_product(matrix, io, context.stream);

  const plan::Schedule& schedule = plan.schedule;
  const auto parameters = parameters_of<DenseJobs>(matrix, io, plan, context);
  const Launch how = launch_of(schedule, parameters.layout, context.stream, may_overlap(matrix.device, flags));
  if (plan.route == BITFOLD_ROUTE_WGMMA) {
    launch_sm90_gemm(matrix, plan.block_tokens, parameters, next_product(next, io.tokens), how);
  } else {
    launch_sm80_gemm(matrix, plan.block_tokens, parameters, how);
  }
  if (!schedule.needs_workspace()) return;

  const u32 tokens = parameters.jobs.job_tokens, groups = tokens <= 32 ? 1 : 4;
  const dim3 grid(schedule.split_candidates(),
                  ceil_div<u32>(schedule.row_warps * ceil_div(tokens, groups * 8), kAddWarps), 1 + schedule.multicast);
  launch(groups == 1 ? add_parts<1> : add_parts<4>, {grid, kAddWarps * 32, 0, context.stream, how.overlap},
         parameters.jobs, io, parameters.parts, u32(plan.block_tokens));
}

void gated_product(const bitfold_matrix& matrix, const Product& io, const plan::Plan& plan, const plan::Next& next,
                   u32 flags, const bitfold_context& context) {
  const DeviceScope scope(matrix.device);
  const auto parameters = parameters_of<GatedJobs>(matrix, io, plan, context);
  const Launch how = launch_of(plan.schedule, parameters.layout, context.stream, may_overlap(matrix.device, flags));
  launch_sm90_gated(matrix, plan.block_tokens, parameters, next_product(next, io.tokens), how);
}

void normed_product(const bitfold_matrix& matrix, const Product& io, const ResidualNorm& norm, const plan::Plan& plan,
                    const plan::Next& next, u32 flags, const bitfold_context& context) {
  const DeviceScope scope(matrix.device);
  auto parameters = parameters_of<DenseJobs>(matrix, io, plan, context);
  parameters.jobs.by_token = true;
  const Launch how = launch_of(plan.schedule, parameters.layout, context.stream, may_overlap(matrix.device, flags));
  launch_sm90_gemm(matrix, plan.block_tokens, parameters, next_product(next, io.tokens), how);
  launch_sm90_normed(parameters, plan.block_tokens, norm, how);
}

}  // namespace bitfold::cuda
