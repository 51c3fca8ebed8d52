// Estimates of how long a product takes, in microseconds.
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

// Unpacking, then the caller's BLAS.
double unpack_cost(const Problem& problem);

}  // namespace bitfold::plan
