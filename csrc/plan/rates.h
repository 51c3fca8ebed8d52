// What a GPU can do at its peak. rates.cpp gives the source of each figure.
#pragma once

#include "bitfold.h"

namespace bitfold::plan {

struct Rates {
  double tensor;      // bf16 multiply-adds with fp32 sums, a clock on a multiprocessor
  double integer;     // 32-bit shifts and logic operations, likewise
  double megahertz;   // the boost clock at which the tensor rate is published
  double l2_bytes;    // of the whole GPU
  double blas_share;  // of the tensor rate, which a BLAS sustains; measured only on Hopper
};

constexpr Rates kH100{2048, 64, 1830, 50 << 20, 0.74};

// A later architecture is taken for the nearest one that is known.
Rates rates_of(const bitfold_device_info& device);

}  // namespace bitfold::plan
