// Estimates of how long a product takes. They are in microseconds, but fitted to rank plans rather than to time them.
#pragma once

#include "plan/schedule.h"

namespace bitfold::plan {

struct Problem {
  const bitfold_matrix& matrix;
  const bitfold_device_info& device;
  i64 tokens;
  double weights;  // those that are read
};

double fused_cost(const Problem& problem, int route, int block_tokens, int stages, const Schedule& schedule);

// Whether a pack is so large for its shape that raw tiles or patches must be common in it.
bool is_bulky(const bitfold_matrix& matrix);

// Whether unpacking, and then the caller's BLAS, beats this fused route.
bool unpacking_pays(const Problem& problem, int route);

}  // namespace bitfold::plan
