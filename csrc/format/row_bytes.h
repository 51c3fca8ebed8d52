// How a row's byte follows from its exponents. Compiles for host and device.
#pragma once

#include "format/validate.h"

namespace bitfold {

constexpr int kLevelUnit = 16;  // levels count sixteenths of an exponent
constexpr int kNoLevel = -1;    // of a row of zeros
constexpr int kTops = 128;

BITFOLD_HD u32 exponent_of(u16 weight) { return weight >> 7 & 255; }
BITFOLD_HD u32 shifted_exponent(u16 weight, u8 shift) { return (exponent_of(weight) - shift) & 255; }

// A row's level is its mean exponent. Zeros say nothing about its scale, and are left out of `sum` and `count`.
BITFOLD_HD int mean_level(u64 sum, u64 count) { return count ? int((kLevelUnit * sum + count / 2) / count) : kNoLevel; }

// Rows whose levels round to the same point of this grid share a centre.
struct Grid {
  int phase, period;  // in levels
  int lowest = 0, highest = 1 << 16;

  BITFOLD_HD int nearest(int level) const {
    level = level < lowest ? lowest : level > highest ? highest : level;
    return phase + (level - phase + period + period / 2) / period * period - period;
  }
};

// `compact`. The commonest exponent of a bell curve is 0.9 above the mean. It becomes symbol 0, as a row of zeros does.
BITFOLD_HD u8 row_centre(int level, Grid grid) {
  return level == kNoLevel ? 0 : u8((grid.nearest(level) + grid.period + 22) / kLevelUnit - grid.period / kLevelUnit);
}

// `fast`. The lowest of the bases that leave the fewest weights to patches, given how often each top occurs.
BITFOLD_HD u8 row_base(const u32* tops, bool zero_symbol) {
  const int first = zero_symbol;  // the first symbol that counts from the base
  u32 covered = 0;
  for (int symbol = first; symbol < 8; ++symbol) covered += tops[symbol];
  u32 most = covered;
  int best = 0;
  for (int base = 1; base <= kHighestBase; ++base) {
    covered += tops[base + 7] - tops[base - 1 + first];
    if (covered > most) most = covered, best = base;
  }
  return u8(best);
}

}  // namespace bitfold
