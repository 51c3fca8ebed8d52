// PTX that only sm_90a has: wgmma, tensor copies and moving registers between warps.
#pragma once

#include <cuda.h>

#include "cuda/common/ptx.cuh"

namespace bitfold::cuda {

template <int kRegisters>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Orders earlier loads and stores of shared memory before TMA's accesses.
__device__ __forceinline__ void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ __forceinline__ void barrier_arrive_for(u32 barrier, u32 threads) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Arrives at this barrier of the cluster's block `rank`.
__device__ __forceinline__ void barrier_arrive_in_block(u32 rank, u32 barrier) {
  asm volatile(
      "{.reg .u32 there; mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there];}" ::
          "r"(barrier),
      "r"(rank)
      : "memory");
}

// Lets the cluster's barrier, even a relaxed one, publish new mbarriers to its other blocks.
__device__ __forceinline__ void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// An L2 policy: data that is read once should be the first to go.
__device__ __forceinline__ u64 cache_policy(bool once) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return once ? first : normal;
}

__device__ __forceinline__ void copy_box(u32 to, const CUtensorMap& map, u32 col, u32 row, u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(col), "r"(row), "r"(barrier), "l"(policy)
      : "memory");
}

// The same, to this place and this barrier in both blocks of a cluster of two.
__device__ __forceinline__ void multicast_box(u32 to, const CUtensorMap& map, u32 col, u32 row, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(col), "r"(row), "r"(barrier), "h"(u16(3))
      : "memory");
}

// What lies beyond the tensor's edges is dropped.
__device__ __forceinline__ void store_box(const CUtensorMap& map, u32 col, u32 row, u32 from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map), "r"(col),
               "r"(row), "r"(from)
               : "memory");
}

// Returns once this thread's stores have read all of their shared memory.
__device__ __forceinline__ void wait_for_store_reads() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Both addresses and `bytes` are multiples of 16.
__device__ __forceinline__ void copy_run(u32 to, const void* from, u32 bytes, u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// Asks L2 for such a run.
__device__ __forceinline__ void prefetch_bulk(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// True in one lane of the warp.
__device__ __forceinline__ bool elect() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

// Whether `mine` holds throughout the four warps that meet at this barrier.
__device__ __forceinline__ bool in_all_four_warps(bool mine, u32 barrier) {
  u32 all;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; bar.red.and.pred p, %2, 128, p; selp.u32 %0, 1, 0, p;}"
               : "=r"(all)
               : "r"(u32(mine)), "r"(barrier));
  return all;
}

// The cluster's barrier, of all its threads that have not exited.
__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ __forceinline__ void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Reads the shared memory of the cluster's block `rank`.
__device__ __forceinline__ float4 load_from_block(u32 rank, u32 at) {
  float4 v;
  asm volatile(
      "{.reg .u32 there; mapa.shared::cluster.u32 there, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [there];}"
      : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
      : "r"(at), "r"(rank));
  return v;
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
#define BITFOLD_SUMS_48(i) BITFOLD_SUMS_32(i), BITFOLD_SUMS_16(i + 32)
#define BITFOLD_SUMS_64(i) BITFOLD_SUMS_32(i), BITFOLD_SUMS_32(i + 32)
#define BITFOLD_SUMS_80(i) BITFOLD_SUMS_64(i), BITFOLD_SUMS_16(i + 64)
#define BITFOLD_SUMS_96(i) BITFOLD_SUMS_64(i), BITFOLD_SUMS_32(i + 64)
#define BITFOLD_SUMS_112(i) BITFOLD_SUMS_96(i), BITFOLD_SUMS_16(i + 96)
#define BITFOLD_SUMS_128(i) BITFOLD_SUMS_64(i), BITFOLD_SUMS_64(i + 64)
#define BITFOLD_SLOTS_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define BITFOLD_SLOTS_32 BITFOLD_SLOTS_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define BITFOLD_SLOTS_48 BITFOLD_SLOTS_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define BITFOLD_SLOTS_64 BITFOLD_SLOTS_48 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define BITFOLD_SLOTS_80 BITFOLD_SLOTS_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define BITFOLD_SLOTS_96 BITFOLD_SLOTS_80 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define BITFOLD_SLOTS_112 BITFOLD_SLOTS_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define BITFOLD_SLOTS_128 BITFOLD_SLOTS_112 \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define BITFOLD_WGMMA(tokens, count, inputs, flag)                                                   \
  asm volatile("{.reg .pred p; setp.ne.u32 p, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #tokens \
               "k16.f32.bf16.bf16 {" BITFOLD_SLOTS_##count "}, " inputs ", p, 1, 1, 0;}"              \
               : BITFOLD_SUMS_##count(0)                                                              \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "r"(u32(add)))
// clang-format on

// Multiplies `a` (64 x 16, in the registers of four warps) by kTokens rows of x, and adds that to the sums or replaces
// them. `x` is the rows' shared address over 16, in the 128-byte swizzle.
template <int kTokens>
__device__ __forceinline__ void wgmma(float* sums, const u32* a, u32 x, bool add) {
  constexpr u64 kSwizzledRows = u64(1) << 62 | u64(1024 / 16) << 32;
  const u64 descriptor = kSwizzledRows | x;
  if constexpr (kTokens == 32) BITFOLD_WGMMA(32, 16, "{%16, %17, %18, %19}, %20", "%21");
  if constexpr (kTokens == 64) BITFOLD_WGMMA(64, 32, "{%32, %33, %34, %35}, %36", "%37");
  if constexpr (kTokens == 96) BITFOLD_WGMMA(96, 48, "{%48, %49, %50, %51}, %52", "%53");
  if constexpr (kTokens == 128) BITFOLD_WGMMA(128, 64, "{%64, %65, %66, %67}, %68", "%69");
  if constexpr (kTokens == 160) BITFOLD_WGMMA(160, 80, "{%80, %81, %82, %83}, %84", "%85");
  if constexpr (kTokens == 192) BITFOLD_WGMMA(192, 96, "{%96, %97, %98, %99}, %100", "%101");
  if constexpr (kTokens == 224) BITFOLD_WGMMA(224, 112, "{%112, %113, %114, %115}, %116", "%117");
  if constexpr (kTokens == 256) BITFOLD_WGMMA(256, 128, "{%128, %129, %130, %131}, %132", "%133");
  static_assert(kTokens % 32 == 0);
}

}  // namespace bitfold::cuda
