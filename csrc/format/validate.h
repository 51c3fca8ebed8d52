// The one check that stands between untrusted bytes and the decoders.
#pragma once

#include "format/geometry.h"

namespace bitfold {

constexpr u64 kDimensionLimit = u64(1) << 31;
constexpr u64 kStepLimit = u64(1) << 25;  // over all strips; 2^34 weights, which keeps offsets within a word
constexpr int kHighestBase = 120;         // of a row in a `fast` pack

inline bitfold_matrix describe(const Header& header, const void* data, int device) {
  return {data, header.bytes, i64(header.rows), i64(header.cols), device, header.layout, header.flags, header.max_side};
}

// Describes the pack at `data`, in host memory and a multiple of 4. Throws Error: BITFOLD_DAMAGED or
// BITFOLD_NEWER_FORMAT. Reads the header, the tables and each side's head and patches, but no codes and no planes.
bitfold_matrix validate(const void* data, u64 bytes);

}  // namespace bitfold
