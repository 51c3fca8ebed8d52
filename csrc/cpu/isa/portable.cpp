// Kernels for any processor. They decode lane by lane with the GPU's own decoder, which is thereby tested on the host.
#define BITFOLD_SIMD

#include "cpu/gemm/multiply.h"
#include "format/fragment.h"

namespace bitfold::cpu {
namespace {

struct Portable {
  using Words = u32 __attribute__((vector_size(16)));
  using Floats = float __attribute__((vector_size(16)));
  static constexpr int block_rows(int tokens) { return tokens <= 2 ? 4 : 2; }
  // Fused or not makes no difference: the product of two bf16 values is exact unless it leaves the normal range.
  static Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }
};

template <int kLayout>
void decode_lanes(const Tile& tile, u16* out, i64 stride) {
  for (int lane = 0; lane < kLanes; ++lane) {
    TileDecoder<kLayout, PackMemory> decoder({tile.table->entries}, lane, tile.flags);
    decoder.open(reinterpret_cast<const u8*>(tile.side), tile.side_words, tile.steps,
                 load<u16>(tile.row_bytes + pair_row(lane, 0)));
    for (int step = 0; step < tile.steps; ++step) {
      const u8* bytes = tile.plane + step * step_bytes(kLayout);
      LanePlane plane{};
      memcpy(plane.low, bytes + lane * sizeof(plane.low), sizeof(plane.low));
      if (kLayout == BITFOLD_LAYOUT_FAST) {
        memcpy(plane.nibbles, bytes + kLowPlaneBytes + lane * sizeof(plane.nibbles), sizeof(plane.nibbles));
      }
      u32 pairs[kPairs];
      if (decoder.ordinary()) {
        decoder.decode(step, plane, FastPath{}, pairs);
      } else {
        decoder.decode(step, plane, SlowPathFromPack{tile.side, tile.column_shifts}, pairs);
      }
      BITFOLD_UNROLLED
      for (int p = 0; p < kPairs; ++p) {
        store(out + pair_row(lane, p) * stride + step * kStepCols + pair_col(lane, p), pairs[p]);
      }
    }
  }
}

void decode(const Tile& tile, u16* out, i64 stride) {
  if (tile.layout == BITFOLD_LAYOUT_COMPACT) return decode_lanes<BITFOLD_LAYOUT_COMPACT>(tile, out, stride);
  decode_lanes<BITFOLD_LAYOUT_FAST>(tile, out, stride);
}

}  // namespace

const Kernels kPortable = {"portable", decode, Widened<Portable>::stage, multiply<Widened<Portable>>,
                           Widened<Portable>::fold_narrow};

}  // namespace bitfold::cpu
