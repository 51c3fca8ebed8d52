// What the kernels keep in shared memory, and where. The planner sizes it; the kernels follow it.
#pragma once

#include <utility>

#include "format/geometry.h"

namespace bitfold::plan {

// The token counts that each kernel is compiled for.
using MmaTokens = std::integer_sequence<int, 8, 16, 32, 64>;
using WgmmaTokens = std::integer_sequence<int, 8, 16, 32, 64, 96, 128, 192, 256>;
using GroupedTokens = std::integer_sequence<int, 8, 32>;

constexpr int kStageCols = 2 * kStepCols;  // 128 bytes of each token: one row of the tensor cores' swizzle
constexpr int kUnitStages = kTileCols / kStageCols;
constexpr int kMostStages = 12;
constexpr int kLoaderWarps = 4;
constexpr int kMostTeamTokens = 128;  // beyond this, a second team's sums and x do not fit
constexpr int kGroupedPairs = 1024;   // routed tokens that one launch of the grouped product sorts
constexpr u32 kPortableSharedBytes = 99 * 1024;

// One copy of the table for each bank, so that look-ups never conflict.
BITFOLD_HD constexpr u32 table_bytes(int layout) {
  return layout == BITFOLD_LAYOUT_COMPACT ? kTableEntries * kLanes * 4 : 0;
}

// A strip's row bytes, the next tile's two offsets, then a side with room for its misalignment and for reading ahead.
constexpr u32 kSlotSide = 32;
BITFOLD_HD constexpr u32 slot_bytes(u32 max_side) {
  return kSlotSide + round_up<u32>(4 * (max_side < 40 ? 40 : max_side) + 12 + 8, 16);
}

// Damaged codes can lead a lane this far past the last slot.
constexpr u32 kOverrunBytes = 48;

// The most warps that decode, given the registers that their sums take.
BITFOLD_HD constexpr int most_warps(int route, int block_tokens) {
  if (route == BITFOLD_ROUTE_MMA) return block_tokens <= 32 ? 16 : 12;
  return block_tokens <= 64 ? 16 : block_tokens <= 128 ? 12 : 8;
}

// Byte offsets for a fused product. The ring of x comes first because its swizzle needs 1024-byte alignment.
struct SharedLayout {
  u32 stages, stage_bytes, table, slots, slot, sums, barriers, routing, bytes;

  SharedLayout() = default;
  BITFOLD_HD SharedLayout(const bitfold_matrix& matrix, u32 block_tokens, u32 row_warps, u32 teams, u32 stages,
                          bool grouped)
      : stages(stages),
        stage_bytes(teams * block_tokens * kStageCols * 2),
        table(stages * stage_bytes),
        slots(table + table_bytes(matrix.layout)),
        slot(slot_bytes(matrix.max_side)),
        sums(slots + row_warps * teams * 2 * slot),
        barriers(sums + (teams - 1) * row_warps * kStripRows * block_tokens * 4),
        routing(barriers + 16 * (kMostStages + 1)),
        bytes(routing + (grouped ? 8 * kGroupedPairs + 16 : 0)) {}
};

}  // namespace bitfold::plan
