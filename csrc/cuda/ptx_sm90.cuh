// PTX that only sm_90a has: wgmma, tensor copies and moving registers between warps.
#pragma once

#include <cuda.h>

#include "cuda/ptx.cuh"

namespace bitfold::cuda {

template <int kRegisters>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Makes earlier writes to shared memory visible to the copy engine.
__device__ __forceinline__ void fence_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ __forceinline__ void copy_box(u32 to, const CUtensorMap& map, u32 col, u32 row, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          to),
      "l"(&map), "r"(col), "r"(row), "r"(barrier)
      : "memory");
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// clang-format off
#define BITFOLD_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define BITFOLD_SUMS_8(i) BITFOLD_SUMS_4(i), BITFOLD_SUMS_4(i + 4)
#define BITFOLD_SUMS_16(i) BITFOLD_SUMS_8(i), BITFOLD_SUMS_8(i + 8)
#define BITFOLD_SUMS_32(i) BITFOLD_SUMS_16(i), BITFOLD_SUMS_16(i + 16)
#define BITFOLD_SUMS_64(i) BITFOLD_SUMS_32(i), BITFOLD_SUMS_32(i + 32)
#define BITFOLD_SLOTS_4 "%0, %1, %2, %3"
#define BITFOLD_SLOTS_8 BITFOLD_SLOTS_4 ", %4, %5, %6, %7"
#define BITFOLD_SLOTS_16 BITFOLD_SLOTS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define BITFOLD_SLOTS_32 BITFOLD_SLOTS_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define BITFOLD_SLOTS_64 BITFOLD_SLOTS_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define BITFOLD_WGMMA(tokens, count, inputs)                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens "k16.f32.bf16.bf16 {" \
               BITFOLD_SLOTS_##count "}, " inputs ", 1, 1, 1, 0;"                \
               : BITFOLD_SUMS_##count(0)                                         \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor))
// clang-format on

// sums += a (64 x 16, in the registers of four warps) times kTokens rows of x. `x` is their shared address over 16,
// in the 128-byte swizzle.
template <int kTokens>
__device__ __forceinline__ void wgmma(float* sums, const u32* a, u32 x) {
  constexpr u64 kSwizzledRows = u64(1) << 62 | u64(1024 / 16) << 32;
  constexpr int kWidth = kTokens >= 128 ? 128 : kTokens >= 64 ? 64 : kTokens;
  const u64 descriptor = kSwizzledRows | x;
  if constexpr (kWidth == 8) BITFOLD_WGMMA(8, 4, "{%4, %5, %6, %7}, %8");
  if constexpr (kWidth == 16) BITFOLD_WGMMA(16, 8, "{%8, %9, %10, %11}, %12");
  if constexpr (kWidth == 32) BITFOLD_WGMMA(32, 16, "{%16, %17, %18, %19}, %20");
  if constexpr (kWidth == 64) BITFOLD_WGMMA(64, 32, "{%32, %33, %34, %35}, %36");
  if constexpr (kWidth == 128) BITFOLD_WGMMA(128, 64, "{%64, %65, %66, %67}, %68");
  if constexpr (kWidth < kTokens) wgmma<kTokens - kWidth>(sums + kWidth / 2, a, x + kWidth * 8);
}

}  // namespace bitfold::cuda
