// The operations between products on the host, written plainly: the GPU's kernels are tested against them.
#include "cpu/layer_ops.h"

#include <algorithm>
#include <cmath>

#include "cpu/floats.h"

namespace bitfold::cpu {

namespace {

float rounded(float value) { return widen(narrow(value)); }

float inverse_rms(const u16* x, float epsilon, i64 cols) {
  double squares = 0;
  for (i64 c = 0; c < cols; c++) squares += widen(x[c]) * widen(x[c]);
  return 1 / std::sqrt(float(squares / cols) + epsilon);
}

void normalise(const u16* x, const u16* weight, float epsilon, i64 cols, u16* out) {
  const float scale = inverse_rms(x, epsilon, cols);
  for (i64 c = 0; c < cols; c++) out[c] = narrow(widen(weight[c]) * rounded(widen(x[c]) * scale));
}

}  // namespace

void add_norm(const u16* x, const u16* residual, const u16* weight, float epsilon, i64 rows, i64 cols, u16* sum,
              u16* out) {
  for (i64 i = 0; x && i < rows * cols; i++) sum[i] = narrow(widen(residual[i]) + widen(x[i]));
  for (i64 row = 0; row < rows; row++)
    normalise((x ? sum : residual) + row * cols, weight, epsilon, cols, out + row * cols);
}

void rotate(u16* x, i64 x_stride, i64 rows, const bitfold_rotation& rotation) {
  const int size = rotation.head_size, half = size / 2;
  for (i64 row = 0; row < rows; row++) {
    const u16 *cos = rotation.cos + row * size, *sin = rotation.sin + row * size;
    for (int h = 0; h < rotation.query_heads + rotation.key_heads; h++) {
      u16* head = x + row * x_stride + h * size;
      const u16* weight = h < rotation.query_heads ? rotation.query_norm : rotation.key_norm;
      if (weight) normalise(head, weight, rotation.epsilon, size, head);
      for (int c = 0; c < half; c++) {
        const float a = widen(head[c]), b = widen(head[c + half]);
        head[c] = narrow(rounded(a * widen(cos[c])) + rounded(-b * widen(sin[c])));
        head[c + half] = narrow(rounded(b * widen(cos[c + half])) + rounded(a * widen(sin[c + half])));
      }
    }
  }
}

void rotate_at(const Heads& queries, const Heads& keys, i64 rows, const bitfold_rotary& rotary) {
  const int size = rotary.head_size, half = size / 2;
  for (const Heads& heads : {queries, keys}) {
    for (i64 i = 0; i < rows * heads.count; i++) {
      const i64 row = i / heads.count, position = std::clamp<i64>(rotary.positions[row], 0, rotary.table_rows - 1);
      const u16 *head = heads.from + row * heads.stride + i % heads.count * size,
                *turn = rotary.table + position * size;
      const float scale = heads.norm ? inverse_rms(head, rotary.epsilon, size) : 1;
      const auto normed = [&](int c) { return widen(head[c]) * scale * (heads.norm ? widen(heads.norm[c]) : 1); };
      for (int c = 0; c < half; c++) {
        const float a = normed(c), b = normed(c + half), cos = widen(turn[c]), sin = widen(turn[c + half]);
        heads.to[i * size + c] = narrow(a * cos - b * sin);
        heads.to[i * size + c + half] = narrow(b * cos + a * sin);
      }
    }
  }
}

void silu_gate(const u16* x, i64 rows, i64 cols, u16* out) {
  for (i64 row = 0; row < rows; row++, x += 2 * cols) {
    for (i64 c = 0; c < cols; c++) {
      const float gate = widen(x[c]);
      *out++ = narrow(rounded(gate / (1 + std::exp(-gate))) * widen(x[cols + c]));
    }
  }
}

}  // namespace bitfold::cpu
