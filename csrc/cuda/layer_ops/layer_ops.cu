// The small kernels between a layer's products. They are bound by latency, so each loads everything before using any.
#include <algorithm>

#include "cuda/common/bf16x8.cuh"
#include "cuda/common/pdl.cuh"
#include "cuda/common/rms_norm.cuh"
#include "cuda/layer_ops/layer_ops.h"

namespace bitfold::cuda {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kSmallBlock = 128;

// One block for each row. A thread holds kHeld vectors of it.
template <int kHeld>
__global__ void __launch_bounds__(kMostThreads)
    add_and_normalise(const Bf16x8* x, const Bf16x8* residual, const Bf16x8* weight, float epsilon, int vectors,
                      Bf16x8* sum, Bf16x8* out) {
  __shared__ float warp_squares[kMostThreads / kLanes];
  // A layer's products push everything else out of L2, so these are asked for before the wait.
  const i64 row = i64(blockIdx.x) * vectors;
  for (int at = 8 * threadIdx.x; at < vectors; at += 8 * blockDim.x) {
    prefetch_line(weight + at);
    prefetch_line(residual + row + at);
  }
  release_then_wait();
  Bf16x8 held[kHeld] = {}, added[kHeld] = {}, weights[kHeld] = {};
#pragma unroll
  for (int i = 0, at = threadIdx.x; i < kHeld; i++, at += blockDim.x) {
    if (at >= vectors) continue;
    held[i] = residual[row + at];
    if (x) added[i] = x[row + at];
    weights[i] = weight[at];
  }
  float squares = 0;
#pragma unroll
  for (int i = 0, at = threadIdx.x; i < kHeld; i++, at += blockDim.x) {
    if (x && at < vectors) sum[row + at] = held[i] = Bf16x8::of([&](int c) { return held[i][c] + added[i][c]; });
    squares = plus_squares(squares, held[i]);
  }
  const float scale = rms_scale(squares, float(8 * vectors), epsilon, warp_squares);
#pragma unroll
  for (int i = 0, at = threadIdx.x; i < kHeld; i++, at += blockDim.x) {
    if (at < vectors) out[row + at] = normalised(held[i], scale, weights[i]);
  }
}

// One warp for each head. Lane l holds channels l, l + 32 and so on, and thus both channels of each rotated pair.
template <int kSteps>
__global__ void __launch_bounds__(kSmallBlock) rotate_heads(u16* x, i64 x_stride, bitfold_rotation rotation) {
  constexpr int kSize = kSteps * kLanes;
  const int head = blockIdx.y * (kSmallBlock / kLanes) + threadIdx.x / kLanes, lane = lane_index();
  const u16* weight = head < rotation.query_heads ? rotation.query_norm : rotation.key_norm;
  if (weight) prefetch_line(weight + lane * kSteps);
  release_then_wait();
  if (head >= rotation.query_heads + rotation.key_heads) return;
  const i64 row = blockIdx.x;
  x += row * x_stride + head * kSize + lane;
  float held[kSteps], cos[kSteps], sin[kSteps], weights[kSteps], squares = 0;
#pragma unroll
  for (int i = 0; i < kSteps; i++) {
    held[i] = bf16_to_float(x[i * kLanes]);
    cos[i] = bf16_to_float(rotation.cos[row * kSize + i * kLanes + lane]);
    sin[i] = bf16_to_float(rotation.sin[row * kSize + i * kLanes + lane]);
    weights[i] = weight ? bf16_to_float(weight[i * kLanes + lane]) : 0;
    squares += held[i] * held[i];
  }
  if (weight) {
    const float scale = rsqrtf(warp_sum(squares) / kSize + rotation.epsilon);
#pragma unroll
    for (int i = 0; i < kSteps; i++) held[i] = rounded(weights[i] * rounded(held[i] * scale));
  }
#pragma unroll
  for (int i = 0; i < kSteps; i++) {
    const float other = held[(i + kSteps / 2) % kSteps], turned = i < kSteps / 2 ? -other : other;
    x[i * kLanes] = u16(round_to_pair(rounded(held[i] * cos[i]) + rounded(turned * sin[i]), 0));
  }
}

// A thread has eight channels of a head's first half, and their partners in the second half.
__global__ void __launch_bounds__(kSmallBlock) rotate_by_position(Heads queries, Heads keys, bitfold_rotary rotary) {
  const int lanes = rotary.head_size / 16, thread = blockIdx.y * kSmallBlock + threadIdx.x, at = thread % lanes;
  const bool is_key = thread / lanes >= queries.count;
  const Heads heads = is_key ? keys : queries;
  const int wanted = thread / lanes - (is_key ? queries.count : 0), head = min(wanted, heads.count - 1);
  const i64 row = blockIdx.x;
  const auto halves = [&](const u16* from, Bf16x8(&both)[2]) {
    both[0] = reinterpret_cast<const Bf16x8*>(from)[at], both[1] = reinterpret_cast<const Bf16x8*>(from)[lanes + at];
  };
  const auto position = [&] {
    return max(i64(0),
               min(i64(__ldcg(reinterpret_cast<const long long*>(rotary.positions + row))), rotary.table_rows - 1));
  };
  release_dependents();
  // Loads cos and sin speculatively, before the PDL wait. If the position was stale, they are loaded again after it.
  const i64 expected = position();
  Bf16x8 x[2], turn[2], weights[2];
  halves(rotary.table + expected * rotary.head_size, turn);
  if (heads.norm) halves(heads.norm, weights);
  wait_for_inputs();
  halves(heads.from + row * heads.stride + head * rotary.head_size, x);
  if (const i64 settled = position(); settled != expected) halves(rotary.table + settled * rotary.head_size, turn);

  float squares = 0;
#pragma unroll
  for (int c = 0; c < 16; c++) squares += x[c / 8][c % 8] * x[c / 8][c % 8];
  for (int distance = 1; distance < lanes; distance *= 2) squares += __shfl_xor_sync(kWholeWarp, squares, distance);
  const float scale = rsqrtf(squares / rotary.head_size + rotary.epsilon);
  const auto normed = [&](int half, int c) { return heads.norm ? x[half][c] * scale * weights[half][c] : x[half][c]; };
  if (wanted != head) return;
  Bf16x8* to = reinterpret_cast<Bf16x8*>(heads.to + (row * heads.count + head) * rotary.head_size);
  to[at] = Bf16x8::of([&](int c) { return normed(0, c) * turn[0][c] - normed(1, c) * turn[1][c]; });
  to[lanes + at] = Bf16x8::of([&](int c) { return normed(1, c) * turn[0][c] + normed(0, c) * turn[1][c]; });
}

__global__ void __launch_bounds__(kSmallBlock) gate_rows(const Bf16x8* x, int vectors, Bf16x8* out) {
  release_then_wait();
  const i64 row = i64(blockIdx.x) * vectors;
  for (int at = blockIdx.y * kSmallBlock + threadIdx.x; at < vectors; at += gridDim.y * kSmallBlock) {
    const Bf16x8 gate = x[2 * row + at], up = x[2 * row + vectors + at];
    out[row + at] = silu_times(gate, up);
  }
}

}  // namespace

void add_norm(const u16* x, const u16* residual, const u16* weight, float epsilon, i64 rows, i64 cols, u16* sum,
              u16* out, int device, void* stream) {
  const int vectors = int(cols / 8), held = vectors <= kMostThreads ? 2 : 4;
  const Launch how{dim3(u32(rows)), dim3(round_up(ceil_div(vectors, held), kLanes)), 0, stream};
  launch_with_pdl(held == 2 ? add_and_normalise<2> : add_and_normalise<4>, device, how,
                  reinterpret_cast<const Bf16x8*>(x), reinterpret_cast<const Bf16x8*>(residual),
                  reinterpret_cast<const Bf16x8*>(weight), epsilon, vectors, reinterpret_cast<Bf16x8*>(sum),
                  reinterpret_cast<Bf16x8*>(out));
}

void rotate(u16* x, i64 x_stride, i64 rows, const bitfold_rotation& rotation, int device, void* stream) {
  const dim3 grid(u32(rows), ceil_div(rotation.query_heads + rotation.key_heads, kSmallBlock / kLanes));
  with_head_size(rotation.head_size, [&](auto size) {
    launch_with_pdl(rotate_heads<decltype(size)::value / kLanes>, device, {grid, kSmallBlock, 0, stream}, x, x_stride,
                    rotation);
  });
}

void rotate_at(const Heads& queries, const Heads& keys, i64 rows, const bitfold_rotary& rotary, int device,
               void* stream) {
  const dim3 grid(u32(rows), ceil_div((queries.count + keys.count) * rotary.head_size / 16, kSmallBlock));
  launch_with_pdl(rotate_by_position, device, {grid, kSmallBlock, 0, stream}, queries, keys, rotary);
}

void silu_gate(const u16* x, i64 rows, i64 cols, u16* out, int device, void* stream) {
  const int vectors = int(cols / 8);
  const dim3 grid(u32(rows), std::min(ceil_div(vectors, kSmallBlock), 1024));
  launch_with_pdl(gate_rows, device, {grid, kSmallBlock, 0, stream}, reinterpret_cast<const Bf16x8*>(x), vectors,
                  reinterpret_cast<Bf16x8*>(out));
}

}  // namespace bitfold::cuda
