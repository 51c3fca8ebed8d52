// The operations between products, on a GPU. Arguments are already checked, and there is work to do.
#pragma once

#include "format/operands.h"

namespace bitfold::cuda {

void add_norm(const u16* x, const u16* residual, const u16* weight, float epsilon, i64 rows, i64 cols, u16* sum,
              u16* out, int device, void* stream);
void rotate(u16* x, i64 x_stride, i64 rows, const bitfold_rotation& rotation, int device, void* stream);
void rotate_at(const Heads& queries, const Heads& keys, i64 rows, const bitfold_rotary& rotary, int device,
               void* stream);
void silu_gate(const u16* x, i64 rows, i64 cols, u16* out, int device, void* stream);

}  // namespace bitfold::cuda
