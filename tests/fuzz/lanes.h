// Unpacks with the GPU kernels' own decoder, a lane at a time, so that the sanitizers see its reads too.
#pragma once

#include <vector>

#include "format/fragment.h"

template <int kLayout>
std::vector<bitfold::u16> unpack_by_lanes(const bitfold_matrix& matrix) {
  using namespace bitfold;
  const Geometry geometry(matrix);
  const u8* pack = static_cast<const u8*>(matrix.data);
  const u32* offsets = reinterpret_cast<const u32*>(pack + geometry.offsets);
  std::vector<u16> weights(matrix.rows * matrix.cols);
  for (u32 number = 0; number < geometry.strips * geometry.tiles; ++number) {
    const u32 strip = number / geometry.tiles, tile = number % geometry.tiles;
    const int steps = geometry.steps_in(tile);
    const u8* side = pack + geometry.sides + 4 * offsets[number];
    const RareParts rare = {reinterpret_cast<const u32*>(side), pack + geometry.column_shifts + tile * kTileCols};
    for (int lane = 0; lane < kLanes; ++lane) {
      const u8* row_bytes = pack + geometry.row_bytes + strip * kStripRows + pair_row(lane, 0);
      TileDecoder<kLayout, PackMemory> decoder({reinterpret_cast<const u32*>(pack + geometry.table)}, lane,
                                               matrix.flags);
      decoder.open(side, offsets[number + 1] - offsets[number], steps, row_bytes[0] | row_bytes[1] << 8);
      for (int step = 0; step < kTileSteps; ++step) {  // as the kernels do, past the end of a short tile
        LanePlane plane = {};
        if (step < steps) {
          const u8* at =
              pack + geometry.planes + (strip * geometry.steps + tile * kTileSteps + step) * step_bytes(kLayout);
          std::memcpy(plane.low, at + 16 * lane, 16);
          if (kLayout == BITFOLD_LAYOUT_FAST) std::memcpy(plane.nibbles, at + kLowPlaneBytes + 8 * lane, 8);
        }
        u32 pairs[kPairs];
        decoder.decode(step, plane, rare, pairs);
        for (int i = 0; i < 2 * kPairs; ++i) {
          const i64 row = strip * kStripRows + pair_row(lane, i / 2);
          const i64 col = tile * kTileCols + step * kStepCols + pair_col(lane, i / 2) + i % 2;
          if (row < matrix.rows && col < matrix.cols)
            weights[row * matrix.cols + col] = u16(pairs[i / 2] >> i % 2 * 16);
        }
      }
    }
  }
  return weights;
}

// For a `compact` or `fast` pack.
inline std::vector<bitfold::u16> unpack_by_lanes(const bitfold_matrix& matrix) {
  return matrix.layout == BITFOLD_LAYOUT_COMPACT ? unpack_by_lanes<BITFOLD_LAYOUT_COMPACT>(matrix)
                                                 : unpack_by_lanes<BITFOLD_LAYOUT_FAST>(matrix);
}
