// Chooses how a GPU runs a product. Pure functions of the problem and the device's facts.
#pragma once

#include "format/geometry.h"

namespace bitfold::plan {

// `x_aligned`: x and its row stride are multiples of 16 bytes. The plan for an unaligned x never needs more workspace
// than the plan for an aligned one. Throws Error where the options force something that cannot run.
bitfold_plan product(const bitfold_matrix& matrix, i64 tokens, bool x_aligned, const bitfold_options& options,
                     const bitfold_device_info& device);

bitfold_plan grouped(const bitfold_matrix& matrix, i64 groups, i64 count, const bitfold_options& options,
                     const bitfold_device_info& device);

// The most strips that one group's rows touch.
inline u32 group_strips(i64 group_rows) {
  return u32(ceil_div<i64>(group_rows, kStripRows)) + (group_rows % kStripRows != 0);
}

// Whether `fast` is clearly faster than `compact` on this GPU.
bool favours_fast(const bitfold_device_info& device);

int layout(bool fast_favoured, u64 weights, u64 free_bytes);

}  // namespace bitfold::plan
