// Any bytes get a verdict, and none beyond them is read.
#include "fenced.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  bitfold_matrix matrix = {};
  const bitfold_status status = bitfold_validate(fenced(data, size), size, &matrix);
  insist(status == BITFOLD_OK || status == BITFOLD_DAMAGED || status == BITFOLD_NEWER_FORMAT, "there is a verdict");
  insist(matrix.bytes == (status == BITFOLD_OK ? size : 0), "only a valid pack is described");
  insist(status != BITFOLD_OK || uint64_t(matrix.rows * matrix.cols) <= size, "a weight takes at least a byte");
  return 0;
}
