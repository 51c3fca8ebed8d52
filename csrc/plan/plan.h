// Chooses how a GPU runs a product. Pure functions of the problem and the device's facts.
#pragma once

#include "plan/schedule.h"

namespace bitfold::plan {

// The schedule and the cost belong to fused routes.
struct Plan : bitfold_plan {
  Schedule schedule;
  double cost;
};

// `x_aligned`: x and its row stride are multiples of 16 bytes. The plan for an unaligned x never needs more workspace
// than the plan for an aligned one. Throws Error where the options force something that cannot run.
Plan product(const bitfold_matrix& matrix, i64 tokens, bool x_aligned, const bitfold_options& options,
             const bitfold_device_info& device);

// The same with the layer's next operation fused in. Has no route where that cannot run, or where two kernels are
// faster.
Plan with_epilogue(const bitfold_matrix& matrix, i64 tokens, int epilogue, const bitfold_options& options,
                   const bitfold_device_info& device);

// The next GEMM, whose first tiles are prefetched into L2. Has no matrix where that would not pay.
struct Next {
  const bitfold_matrix* matrix;
  Plan plan;
};
Next next(const bitfold_matrix* matrix, i64 tokens, const bitfold_device_info& device);

bitfold_plan grouped(const bitfold_matrix& matrix, i64 groups, i64 count, const bitfold_options& options,
                     const bitfold_device_info& device);

// One or two grouped products on tokens sorted by expert. The workspace starts with the list of batches.
struct SortedPlan {
  Plan products[2];
  i64 rows;                // of sorted tokens, with the gaps between experts
  u64 places, buffers[2];  // offsets; products go from one buffer to the other
  u64 workspace_bytes;     // 0 if this GPU or these matrices cannot take the route
};

// With `down`, the first product is gated and feeds the second.
SortedPlan sorted(const bitfold_matrix& matrix, const bitfold_matrix* down, i64 groups, i64 count,
                  const bitfold_options& options, const bitfold_device_info& device);

// Whether a lone grouped product gains from sorting, which costs two more launches.
bool sorting_pays(i64 groups, i64 count, const bitfold_options& options);

// The most strips that one group's rows touch.
inline u32 group_strips(i64 group_rows) {
  return u32(ceil_div<i64>(group_rows, kStripRows)) + (group_rows % kStripRows != 0);
}

// Whether `fast` is clearly faster than `compact` on this GPU.
bool favours_fast(const bitfold_device_info& device);

int layout(bool fast_favoured, u64 weights, u64 free_bytes);

}  // namespace bitfold::plan
