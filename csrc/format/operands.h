// The checked arguments of a product, as the back ends take them.
#pragma once

#include "format/geometry.h"

namespace bitfold {

struct Product {
  const u16* x;
  i64 x_stride;
  i64 tokens;
  const u16* bias;
  u16* y;
  i64 y_stride;
};

struct GroupedProduct {
  i64 groups;
  const i64* ids;
  i64 count;
  const u16* x;
  i64 x_stride;
  i64 repeat;
  const u16* bias;
  u16* y;
};

}  // namespace bitfold
