// Ends a product whose jobs were all split with one kernel: it adds the parts and the residual, and normalises.
#include "cuda/common/bf16x8.cuh"
#include "cuda/common/pdl.cuh"
#include "cuda/common/rms_norm.cuh"
#include "cuda/gemm/fused.cuh"

namespace bitfold::cuda {
namespace {

constexpr u32 kMostThreads = plan::kMostNormedRows / 8, kPartsAtOnce = 4;

// A block is a token, and a thread has eight of its rows. Parts are added in the order of their blocks.
__global__ void __launch_bounds__(kMostThreads, 1)
    add_parts_and_normalise(const __grid_constant__ DenseJobs::Parameters parameters, const float4* parts,
                            u32 block_tokens, const ResidualNorm norm, Bf16x8* y) {
  __shared__ float warp_squares[kMostThreads / kLanes];
  release_dependents();
  const plan::Schedule& schedule = parameters.schedule;
  const u32 vectors = parameters.rows / 8, at = min(threadIdx.x, vectors - 1);
  const u64 mine = u64(blockIdx.x) * vectors + at;
  const Bf16x8 *residual = reinterpret_cast<const Bf16x8*>(norm.residual) + mine,
               *weight = reinterpret_cast<const Bf16x8*>(norm.weight) + at;
  if (at % 8 == 0) prefetch_line(weight), prefetch_line(residual);  // the layer's products have pushed these out of L2

  const u32 token_block = blockIdx.x / parameters.job_tokens, token = blockIdx.x - token_block * parameters.job_tokens;
  const u32 row_block = at / 2 / schedule.row_warps, row_warp = at / 2 - row_block * schedule.row_warps;
  const DenseJobs jobs(parameters, row_block, block_tokens);
  const u32 job = token_block * schedule.row_blocks + jobs.block(), first = schedule.first_block_of(job);
  const auto part_of = [&](u32 block) {
    return part_index(jobs, block, job, row_warp, block_tokens) + token * 4 + at % 2;
  };
  // Every block of a job but the first starts with that job, so their parts lie evenly spaced.
  const u32 spacing = 2 * (schedule.row_warps << schedule.multicast) * block_tokens * 4;
  u32 next = part_of(first), later = part_of(first + 1);
  int left = int(schedule.last_block_of(job) - first + 1);
  if (next | later | left) wait_for_inputs();  // Always, but now ptxas cannot put the divisions after the wait.

  const Bf16x8 held = *residual, weights = *weight;
  float sums[8] = {};
#pragma unroll 1
  for (; left > 0; left -= kPartsAtOnce) {
    float4 theirs[2 * kPartsAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; i++, next = later, later += spacing) {
      if (i < left) theirs[2 * i] = __ldcg(parts + next), theirs[2 * i + 1] = __ldcg(parts + next + 2);
    }
#pragma unroll
    for (int i = 0; i < 2 * kPartsAtOnce; i++) add_four(sums + i % 2 * 4, theirs[i]);
  }

  const Bf16x8 product = Bf16x8::of([&](int c) { return sums[c]; });
  const Bf16x8 sum = Bf16x8::of([&](int c) { return held[c] + product[c]; });
  const bool real = threadIdx.x < vectors;
  if (real) reinterpret_cast<Bf16x8*>(norm.sum)[mine] = sum;
  const float scale = rms_scale(real ? plus_squares(0, sum) : 0, float(parameters.rows), norm.epsilon, warp_squares);
  if (real) y[mine] = normalised(sum, scale, weights);
}

}  // namespace

void launch_sm90_normed(const FusedParameters<DenseJobs>& p, int block_tokens, const ResidualNorm& norm,
                        const Launch& product) {
  // Blocks start early, on the few multiprocessors that the product has left. Asking for over half of the shared memory
  // keeps them from crowding there.
  const size_t unused = p.jobs.tokens <= product.grid.x ? 128 * 1024 : 0;
  const Launch how{p.jobs.tokens, round_up<u32>(p.jobs.rows / 8, kLanes), unused, product.stream, product.overlap};
  launch(add_parts_and_normalise, how, p.jobs, p.parts, u32(block_tokens), norm, reinterpret_cast<Bf16x8*>(p.io.y));
}

}  // namespace bitfold::cuda
