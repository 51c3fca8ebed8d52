// The one check that stands between untrusted bytes and the decoders.
#pragma once

#include "format/geometry.h"

namespace bitfold {

// Describes the pack at `data`, in host memory and a multiple of 4. Throws Error: BITFOLD_DAMAGED or
// BITFOLD_NEWER_FORMAT. Reads the header, the tables and each side's head and patches, but no codes and no planes.
bitfold_matrix validate(const void* data, u64 bytes);

}  // namespace bitfold
