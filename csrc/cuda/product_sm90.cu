// The engine for Hopper: the copy engine brings x, and wgmma takes decoded weights as its register operand.
#include <cudaTypedefs.h>

#include "cuda/fused.cuh"
#include "cuda/ptx_sm90.cuh"

namespace bitfold::cuda {
namespace {

template <int kBlockTokens>
class WgmmaEngine {
 public:
  static constexpr int kTokens = kBlockTokens;
  static constexpr int kMostWarps = plan::most_warps(BITFOLD_ROUTE_WGMMA, kTokens);
  static constexpr int kFillers = 1;
  using Source = CUtensorMap;

  __device__ __forceinline__ static void become_loader(const Source& map) {
    give_up_registers<32>();
    if (threadIdx.x == 0) prefetch_map(map);
  }
  __device__ __forceinline__ static void become_decoder() {
    claim_registers<kMostWarps == 16 ? 112 : kMostWarps == 12 ? 160 : 232>();
  }
  __device__ __forceinline__ static void publish_barriers() { fence_copy_engine(); }
  __device__ __forceinline__ static bool loads(u32) { return threadIdx.x == 0; }
  __device__ __forceinline__ static void finish_loading() {}

  // What lies beyond x arrives as zeros.
  __device__ __forceinline__ static void load(const Source& map, const Product&, const DenseJobs& jobs, const Job& job,
                                              u32 first_col, const Ring& ring) {
    barrier_arrive_expecting(ring.filled(), jobs.schedule().teams * kBoxBytes);
#pragma unroll 1
    for (u32 team = 0; team < jobs.schedule().teams; team++) {
      copy_box(ring.data() + team * kBoxBytes, map, first_col + team * kTileCols, job.first_token, ring.filled());
    }
  }

  __device__ __forceinline__ WgmmaEngine(Ring& ring, u32 team) : ring_(ring), box_(team * kBoxBytes) { pin_sums(); }

  // `step` is 0 or 1, within the stage. A step's product runs while the next step is decoded.
  __device__ __forceinline__ void multiply(int step, const u32 (&pairs)[kPairs]) {
    if (step == 0) ring_.wait_filled();
    const u32 x = (ring_.data() + box_) / 16 + step * 4;
    wgmma_fence();
    wgmma<kTokens>(sums, pairs, x);
    wgmma<kTokens>(sums, pairs + 4, x + 2);
    wgmma_commit();
    wgmma_wait<1>();
    if (step == 0) {
      release_stage();
    } else {
      in_use_ = ring_.drained();
      ring_.advance();
    }
  }

  __device__ __forceinline__ void finish() {
    wgmma_wait<0>();
    pin_sums();
    release_stage();
  }

  float sums[kTokens / 2] = {};

 private:
  static constexpr u32 kBoxBytes = kTokens * plan::kStageCols * 2;

  __device__ __forceinline__ void release_stage() const {
    if (in_use_ && lane_index() == 0) barrier_arrive(in_use_);
  }

  // Keeps the compiler from moving uses of the sums across the fences around them.
  __device__ __forceinline__ void pin_sums() {
#pragma unroll
    for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
  }

  Ring& ring_;
  u32 box_, in_use_ = 0;
};

CUtensorMap map_of(const Product& io, i64 cols, u32 block_tokens) {
  static const auto encode = [] {  // looked up, so that the library loads without a driver
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    require(function, "the driver has no tensor maps; update it", BITFOLD_UNSUPPORTED_DEVICE);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t sizes[] = {cuuint64_t(cols), cuuint64_t(io.tokens)};
  const cuuint64_t stride = 2 * (io.tokens > 1 ? io.x_stride : round_up<i64>(cols, 8));
  const cuuint32_t box[] = {plan::kStageCols, block_tokens}, every_element[] = {1, 1};
  CUtensorMap map;
  const CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<u16*>(io.x), sizes, &stride, box,
                                 every_element, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(result == CUDA_SUCCESS, "the driver refused x's address or stride", BITFOLD_CUDA_ERROR);
  return map;
}

}  // namespace

void launch_wgmma(const bitfold_matrix& matrix, int block_tokens, const FusedParameters<DenseJobs>& parameters,
                  const Launch& how) {
  const CUtensorMap map = map_of(parameters.io, matrix.cols, block_tokens);
  with_value(plan::WgmmaTokens(), block_tokens,
             [&](auto tokens) { launch_fused<WgmmaEngine<tokens.value>>(matrix.layout, parameters, map, how); });
}

}  // namespace bitfold::cuda
