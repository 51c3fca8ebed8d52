// Encodes a tile of a `compact` pack. Compiles for host and device.
#pragma once

#include "format/tile.h"

namespace bitfold::encoder {

// ORs `bits`, highest first, into a string from bit `position` on. Neighbouring lanes share words.
BITFOLD_HD void put_bits(u32* string, int position, u32 bits) {
  const u64 placed = u64(bits) << (32 - (position & 31));
  u32* words = string + (position >> 5);
#ifdef __CUDA_ARCH__
  atomicOr(words, u32(placed >> 32));
  atomicOr(words + 1, u32(placed));
#else
  words[0] |= u32(placed >> 32);
  words[1] |= u32(placed);
#endif
}

struct Compact {
  static constexpr int kLayout = BITFOLD_LAYOUT_COMPACT;
  static constexpr int kMostDrift = 255;  // of the lane starts about their slope
  static constexpr int kMostPatches = 255;

  // Half a step's codes, first one highest, and their length; by 2 * step + half.
  u32 groups[2 * kTileSteps][kLanes];
  u8 group_lengths[2 * kTileSteps][kLanes];
  int lengths[kLanes];
  int starts[kLanes + 1];
  int slope, lowest_drift, patches;
  u32 string[max_coded_side_words(kLayout)];

  // Returns the words in the tile's side if it is coded. Only with `kKeep` can the tile then be written.
  template <bool kKeep>
  BITFOLD_HD u32 measure(const Job& job, Tile& tile, int steps) {
    spread(kLanes, [&](int lane) { code_lane<kKeep>(*job.code, tile, lane, steps); });
    once([&] {
      patches = tile.patches();
      place_lanes();
    });
    return patches > kMostPatches ? ~0u : u32(kSideHeadWords + ceil_div(starts[kLanes], 32) + patches);
  }

  BITFOLD_HD void write(const Job& job, const Tile& tile, int steps, bool raw, u32* planes, u32* side) {
    write_planes(tile, steps, kSignMantissa, planes);
    if (raw) return write_planes(tile, steps, kExponents, side);

    u8* head = reinterpret_cast<u8*>(side);
    once([&] { head[0] = u8(slope), head[1] = u8(slope >> 8), head[2] = u8(patches); });
    spread(kLanes + 1, [&](int lane) { head[3 + lane] = u8(starts[lane] - lane * slope - lowest_drift); });

    const int words = ceil_div(starts[kLanes], 32);
    spread(words + 1, [&](int i) { string[i] = 0; });
    spread(kLanes, [&](int lane) {
      int forward = starts[lane], backward = starts[lane + 1];
      for (int step = 0; step < steps; ++step) {
        const int first = group_lengths[2 * step][lane], second = group_lengths[2 * step + 1][lane];
        put_bits(string, forward, groups[2 * step][lane] << (32 - first));
        forward += first;
        backward -= second;
        put_bits(string, backward, reverse_bits(groups[2 * step + 1][lane]));
      }
    });
    spread(words, [&](int i) { side[kSideHeadWords + i] = string[i]; });

    write_patches(tile, side + kSideHeadWords + words, [&](int lane, int step, int pair) {
      const u32 centre = tile.row_byte(lane, pair);
      return tile.pair(lane, step, pair) ^ add_exponents(job.code->stand_in_symbols, as_exponents(centre, centre));
    });
  }

 private:
  template <bool kKeep>
  BITFOLD_HD void code_lane(const PairCode& code, Tile& tile, int lane, int steps) {
    const u32 centres[2] = {tile.row_byte(lane, 0) * as_exponents(1, 1), tile.row_byte(lane, 1) * as_exponents(1, 1)};
    u64 patched = 0;
    int total = 0;
    for (int group = 0; group < 2 * steps; ++group) {
      // Groups are 16 columns apart, so the pairs of step 0 serve for all.
      const auto code_of = [&](int pair) {
        const u32 weights = tile.pairs[pair_row(lane, pair)][8 * group + pair_col(lane, pair) / 2];
        const u32 symbols = subtract_exponents(weights, centres[pair % 2]);
        return code.codes[code.classes[symbols >> 7 & 255] * kClasses + code.classes[symbols >> 23 & 255]];
      };
      u32 a = code_of(0), b = code_of(1), c = code_of(2), d = code_of(3);
      // Patch the longest until the rest fit. The stand-in has at most six bits, so this ends.
      while (code_length(a + b + c + d) > kGroupBits) {
        const auto longer = [](u32 x, u32 y) { return code_length(x) >= code_length(y) ? x : y; };
        const u32 longest = longer(longer(a, b), longer(c, d));
        const int pair = longest == a ? 0 : longest == b ? 1 : longest == c ? 2 : 3;
        a = pair == 0 ? code.stand_in : a;
        b = pair == 1 ? code.stand_in : b;
        c = pair == 2 ? code.stand_in : c;
        d = pair == 3 ? code.stand_in : d;
        patched |= u64(1) << (4 * group + pair);
      }
      const u32 length = code_length(a + b + c + d);
      total += length;
      if (kKeep) {
        const auto append = [](u32 bits, u32 next) { return bits << (next & 31) | code_bits(next); };
        groups[group][lane] = append(append(append(code_bits(a), b), c), d);
        group_lengths[group][lane] = u8(length);
      }
    }
    lengths[lane] = total;
    tile.patched[lane] = patched;
  }

  // Starts each lane as early as `slope` allows, leaving unused bits where lanes fall too far behind it. Returns false
  // if they run too far ahead of it, which no gap can mend.
  BITFOLD_HD bool try_slope(int candidate) {
    int drift = 0, lowest = 0, highest = 0;
    starts[0] = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      drift += lengths[lane] - candidate;
      if (drift < highest - kMostDrift) drift = highest - kMostDrift;
      if (drift < lowest) lowest = drift;
      if (drift > highest) highest = drift;
      starts[lane + 1] = drift + (lane + 1) * candidate;
    }
    slope = candidate, lowest_drift = lowest;
    return highest - lowest <= kMostDrift;
  }

  // The mean length nearly always leaves no gap. Otherwise the least slope that works leaves the least.
  BITFOLD_HD void place_lanes() {
    int total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += lengths[lane];
    if (try_slope((total + kLanes / 2) / kLanes) && starts[kLanes] == total) return;
    int low = 0, high = 2 * kTileSteps * kGroupBits;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (try_slope(middle)) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    try_slope(low);
  }

  static BITFOLD_HD void write_planes(const Tile& tile, int steps, u32 mask, u32* out) {
    spread(kLanes, [&](int lane) {
      for (int step = 0; step < steps; ++step) {
        u32* words = out + 4 * (step * kLanes + lane);
        for (int i = 0; i < 4; ++i) {
          words[i] = (tile.pair(lane, step, 2 * i) & mask) | rotate_left(tile.pair(lane, step, 2 * i + 1) & mask, 24);
        }
      }
    });
  }
};

}  // namespace bitfold::encoder
