#include <algorithm>

#include "cuda/plain.h"
#include "cuda/ptx.cuh"
#include "cuda/runtime.cuh"

namespace bitfold::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kTokens = 8;

const u16* weights_of(const bitfold_matrix& matrix) {
  return reinterpret_cast<const u16*>(static_cast<const u8*>(matrix.data) + sizeof(Header));
}

Launch warp_for_each(i64 tasks, void* stream) {
  return {u32(std::min<i64>(ceil_div<i64>(tasks, kWarps), 1 << 16)), kWarps * 32, 0, stream};
}

template <class Run>
__device__ void for_each_task(i64 tasks, Run&& run) {
  for (i64 task = blockIdx.x * kWarps + threadIdx.x / 32; task < tasks; task += gridDim.x * kWarps) run(task);
}

// Multiplies one row by up to kCount tokens, with the whole warp.
template <int kCount>
__device__ void multiply_row(const u16* row, i64 cols, const u16* bias, const u16* x, i64 x_stride, i64 count, u16* y,
                             i64 y_stride) {
  float sums[kCount] = {};
#pragma unroll 4
  for (i64 col = lane_index(); col < cols; col += 32) {
    const float weight = bf16_to_float(row[col]);
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      if (i < count) sums[i] = fmaf(weight, bf16_to_float(x[i * x_stride + col]), sums[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; i++) {
    for (int distance = 16; distance > 0; distance /= 2) sums[i] += __shfl_xor_sync(kWholeWarp, sums[i], distance);
    if (i < count && lane_index() == 0)
      y[i * y_stride] = u16(round_to_pair(sums[i] + (bias ? bf16_to_float(*bias) : 0), 0));
  }
}

__global__ void multiply(const u16* weights, i64 rows, i64 cols, Product io) {
  for_each_task(rows * ceil_div<i64>(io.tokens, kTokens), [&](i64 task) {
    const i64 row = task % rows, token = task / rows * kTokens;
    multiply_row<kTokens>(weights + row * cols, cols, io.bias ? io.bias + row : nullptr, io.x + token * io.x_stride,
                          io.x_stride, io.tokens - token, io.y + token * io.y_stride + row, io.y_stride);
  });
}

__global__ void multiply_grouped(const u16* weights, i64 group_rows, i64 cols, GroupedProduct io) {
  for_each_task(io.count * group_rows, [&](i64 task) {
    const i64 pair = task / group_rows, id = io.ids[pair];
    if (id < 0 || id >= io.groups) {
      if (lane_index() == 0) io.y[task] = 0;
      return;
    }
    const i64 row = id * group_rows + task % group_rows;
    multiply_row<1>(weights + row * cols, cols, io.bias ? io.bias + row : nullptr,
                    io.x + pair / io.repeat * io.x_stride, 0, 1, io.y + task, 0);
  });
}

__global__ void gather(const u16* weights, i64 rows, i64 cols, const i64* ids, i64 count, u16* out) {
  for_each_task(count, [&](i64 task) {
    const i64 id = ids[task];
    for (i64 col = lane_index(); col < cols; col += 32) {
      out[task * cols + col] = id >= 0 && id < rows ? weights[id * cols + col] : kNan;
    }
  });
}

}  // namespace

void plain_unpack(const bitfold_matrix& matrix, i64 first, i64 count, u16* out, void* stream) {
  check(cudaMemcpyAsync(out, weights_of(matrix) + first * matrix.cols, count * matrix.cols * 2,
                        cudaMemcpyDeviceToDevice, static_cast<cudaStream_t>(stream)));
}

void plain_lookup(const bitfold_matrix& matrix, const i64* ids, i64 count, u16* out, void* stream) {
  launch(gather, warp_for_each(count, stream), weights_of(matrix), matrix.rows, matrix.cols, ids, count, out);
}

void plain_product(const bitfold_matrix& matrix, const Product& io, void* stream) {
  launch(multiply, warp_for_each(matrix.rows * ceil_div<i64>(io.tokens, kTokens), stream), weights_of(matrix),
         matrix.rows, matrix.cols, io);
}

void plain_grouped_product(const bitfold_matrix& matrix, const GroupedProduct& io, void* stream) {
  const i64 group_rows = matrix.rows / io.groups;
  launch(multiply_grouped, warp_for_each(io.count * group_rows, stream), weights_of(matrix), group_rows, matrix.cols,
         io);
}

}  // namespace bitfold::cuda
