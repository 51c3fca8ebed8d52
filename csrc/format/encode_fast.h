// Encodes a tile of a `fast` pack, four weights to a word. Compiles for host and device.
#pragma once

#include "format/tile.h"

namespace bitfold::encoder {

struct Fast {
  static constexpr int kLayout = BITFOLD_LAYOUT_FAST;

  // Returns the words in the tile's side if it is coded.
  template <bool kKeep>
  BITFOLD_HD u32 measure(const Job& job, Tile& tile, int steps) {
    const bool zero_symbol = job.flags & kZeroSymbol;
    spread(kLanes, [&](int lane) {
      const u32 bases = bases_of(tile, lane);
      u64 patched = 0;
      for (int step = 0; step < steps; ++step) {
        for (int quad = 0; quad < 4; ++quad) {
          const u32 wrong = errors(bytes_of(tile, lane, step, quad, 8), bases, zero_symbol);
          if (wrong) patched |= u64((wrong & 0xFFFF ? 1 : 0) | (wrong >> 16 ? 2 : 0)) << (kPairs * step + 2 * quad);
        }
      }
      tile.patched[lane] = patched;
    });
    return u32(tile.patches());
  }

  BITFOLD_HD void write(const Job& job, const Tile& tile, int steps, bool raw, u32* planes, u32* side) {
    const bool zero_symbol = job.flags & kZeroSymbol;
    spread(kLanes, [&](int lane) {
      const u32 bases = bases_of(tile, lane);
      const auto nibbles_of = [&](u32 high) {
        return (high & kSigns) | (raw ? high & kSymbols : symbols(high, bases, zero_symbol));
      };
      for (int step = 0; step < steps; ++step) {
        u32* plane = planes + step * (step_bytes(kLayout) / 4);
        for (int i = 0; i < 2; ++i) {
          const u32 even = bytes_of(tile, lane, step, 2 * i, 8), odd = bytes_of(tile, lane, step, 2 * i + 1, 8);
          const u32 even_low = bytes_of(tile, lane, step, 2 * i, 0), odd_low = bytes_of(tile, lane, step, 2 * i + 1, 0);
          plane[4 * lane + 2 * i] = even_low;
          plane[4 * lane + 2 * i + 1] = odd_low;
          plane[kLowPlaneBytes / 4 + 2 * lane + i] = nibbles_of(even) | rotate_left(nibbles_of(odd), 28);
          if (raw) side[2 * (step * kLanes + lane) + i] = (even & kRest) | rotate_left(odd & kRest, 28);
        }
      }
    });
    if (raw) return;
    write_patches(tile, side, [&](int lane, int step, int pair) {
      const u32 all = errors(bytes_of(tile, lane, step, pair / 2, 8), bases_of(tile, lane), zero_symbol);
      const u32 wrong = all >> 16 * (pair % 2);
      return (wrong & 0xFF) << 8 | (wrong & 0xFF00) << 16;
    });
  }

 private:
  // The parts of four high bytes.
  static constexpr u32 kSigns = 0x80808080, kRest = 0x78787878, kSymbols = 0x07070707;

  // The low (`shift` 0) or high (8) bytes of pairs 2 * quad and 2 * quad + 1.
  static BITFOLD_HD u32 bytes_of(const Tile& tile, int lane, int step, int quad, int shift) {
    const u32 even = tile.pair(lane, step, 2 * quad) >> shift & 0x00FF00FF;
    const u32 odd = tile.pair(lane, step, 2 * quad + 1) >> shift & 0x00FF00FF;
    return ((even | even >> 8) & 0xFFFF) | (odd | odd >> 8) << 16;
  }

  static BITFOLD_HD u32 bases_of(const Tile& tile, int lane) {
    return tile.row_byte(lane, 0) * 0x0101 + tile.row_byte(lane, 1) * 0x01010000;
  }

  // 0x7F in each byte that has any of its low seven bits set.
  static BITFOLD_HD u32 where_set(u32 bytes) {
    const u32 carries = ((bytes & ~kSigns) + ~kSigns) & kSigns;
    return carries - (carries >> 7);
  }

  static BITFOLD_HD u32 symbols(u32 high, u32 bases, bool zero_symbol) {
    const u32 distances = ((high | kSigns) - bases) & kSymbols;
    return zero_symbol ? distances & where_set(high) : distances;
  }

  // The tops that a decoder will find, XOR the true ones.
  static BITFOLD_HD u32 errors(u32 high, u32 bases, bool zero_symbol) {
    const u32 written = symbols(high, bases, zero_symbol);
    const u32 found = zero_symbol ? (written + bases) & where_set(written) : written + bases;
    return found ^ (high & ~kSigns);
  }
};

}  // namespace bitfold::encoder
