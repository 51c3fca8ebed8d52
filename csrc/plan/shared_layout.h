// What the kernels keep in shared memory, and where. The planner sizes it; the kernels follow it.
#pragma once

#include <utility>

#include "plan/schedule.h"

namespace bitfold::plan {

// The token counts that each kernel is compiled for.
using MmaTokens = std::integer_sequence<int, 8, 16, 32, 64, 128, 256>;
using WgmmaTokens = std::integer_sequence<int, 8, 16, 32, 64, 96, 128, 160, 192, 224, 256>;
using GroupedTokens = std::integer_sequence<int, 8, 32>;
using SortedMmaTokens = std::integer_sequence<int, 32, 128>;
using SortedWgmmaTokens = std::integer_sequence<int, 8, 16, 32, 64, 128, 192>;

constexpr int kStageCols = 2 * kStepCols;  // 128 bytes of each token: one row of the tensor cores' swizzle
constexpr int kUnitStages = kTileCols / kStageCols;
constexpr int kMostStages = 12;
// mbarriers come in pairs, full and then empty. There is a pair for each stage, one for the teams' sums, two for the
// slots and last, on Hopper, a second pair for each stage. The constants are indexes of pairs.
constexpr int kBarrierBytes = 8, kBarrierPairBytes = 2 * kBarrierBytes;
constexpr int kTeamBarriers = kMostStages, kSlotBarriers = kTeamBarriers + 1, kExtraBarriers = kSlotBarriers + 2;
static_assert(kMostStages <= kLanes, "one lane sets up each stage's barriers");
constexpr int kProducerWarps = 4;        // a whole warpgroup, since registers are traded by warpgroup
constexpr int kGroupedPairs = 1024;      // routed tokens that one launch of the grouped product sorts
constexpr int kMostSortedGroups = 2048;  // experts that the sorting kernel counts in shared memory
// The kernel that adds parts and normalises holds a row in registers, and gains nothing in smaller blocks of tokens.
constexpr int kMostNormedRows = 8192, kFewestNormedTokens = 64;
constexpr u32 kSm80SharedBytes = 99 * 1024;

// One copy of the table for each bank, so that look-ups never conflict.
BITFOLD_HD constexpr u32 table_bytes(int layout) {
  return layout == BITFOLD_LAYOUT_COMPACT ? kTableEntries * kLanes * 4 : 0;
}

// A slot is a warp's buffer for one tile: the strip's row bytes, a tile descriptor, the side with room for its
// misalignment and for reading ahead, and any column shifts. Hopper also keeps one step of a raw side there.
constexpr u32 kTileDescriptorBytes = 16;
constexpr u32 kSlotSide = kStripRows + kTileDescriptorBytes;
static_assert(kSlotSide % 16 == 0, "asynchronous copies need a destination aligned to 16 bytes");
BITFOLD_HD constexpr u32 slot_bytes(const bitfold_matrix& matrix) {
  const u32 least = raw_side_words(matrix.layout, 1);
  return kSlotSide + round_up<u32>(4 * (matrix.max_side < least ? least : matrix.max_side) + 12 + 8, 16) +
         (matrix.flags & kColumnShifts ? kTileCols : 0);
}

// Damaged codes can lead a lane this far past the last slot.
constexpr u32 kOverrunBytes = 48;

// sm80_wide_gemm has one shape.
constexpr int kWideTokens = 256, kWideStrips = 8;
BITFOLD_HD constexpr bool is_wide(int route, int block_tokens) {
  return route == BITFOLD_ROUTE_MMA && block_tokens == kWideTokens;
}

// The most warps that decode, given the registers that their accumulators take.
BITFOLD_HD constexpr int most_warps(int route, int block_tokens) {
  if (route == BITFOLD_ROUTE_MMA) return block_tokens <= 16 ? 16 : block_tokens <= 64 ? 12 : 8;
  return block_tokens <= 96 ? 16 : block_tokens <= 192 ? 12 : 8;
}

// Beyond these, a second team's sums and x do not fit.
BITFOLD_HD constexpr bool allows_teams(int route, int block_tokens) {
  return block_tokens <= (route == BITFOLD_ROUTE_MMA ? 64 : 128);
}

// Up to here, Hopper too multiplies with mma.sync: its warps need not keep in step, nor come in fours.
constexpr int kMmaSyncTokens = 16;
// Up to here a kernel's start counts most, so it has no multicast, no bands of jobs and no staged epilogue.
constexpr int kNarrowTokens = 32;

// The tokens that TMA stores at once. Each expert's tokens start at a multiple of it.
BITFOLD_HD constexpr u32 store_box_tokens(int block_tokens) { return block_tokens < 16 ? 8 : 16; }

// The tokens that TMA loads at once, where each expert has its own number.
BITFOLD_HD constexpr u32 sorted_x_box(int block_tokens) {
  return block_tokens <= kNarrowTokens ? 8 : block_tokens <= 64 ? 16 : 32;
}

// Byte offsets for a fused product. The ring comes first because the swizzle of x needs 1024-byte alignment. A stage
// has x for each team and, on Hopper, then two steps of planes for each warp. In sm80_wide_gemm it has one step
// of x, and then of decoded weights.
struct SharedLayout {
  u32 stages, stage_bytes, planes, table, slots, slot, sums, barriers, routing, bytes;

  SharedLayout() = default;
  BITFOLD_HD SharedLayout(const bitfold_matrix& matrix, int route, u32 block_tokens, const Schedule& schedule,
                          u32 stage_count, bool grouped) {
    const u32 warps = schedule.row_warps * schedule.teams, warp_sums = kStripRows * block_tokens * 4;
    stages = stage_count;
    const bool wide = is_wide(route, block_tokens);
    planes = schedule.teams * block_tokens * (wide ? kStepCols : kStageCols) * 2;
    stage_bytes = planes + (wide                           ? warps * kStripRows * kStepCols * 2
                            : route == BITFOLD_ROUTE_WGMMA ? round_up<u32>(warps * 2 * step_bytes(matrix.layout), 1024)
                                                           : 0);
    table = stages * stage_bytes;
    slots = table + table_bytes(matrix.layout);
    slot = slot_bytes(matrix);
    sums = slots + (wide ? 1 : 2) * warps * slot;
    // A cluster reduces its accumulators last, so they may overwrite every other buffer.
    const u32 pool = warps * warp_sums, teams_end = sums + (warps - schedule.row_warps) * warp_sums;
    barriers = schedule.cluster == 1 ? teams_end : pool > sums ? pool : sums;
    routing = barriers + (kExtraBarriers + (route == BITFOLD_ROUTE_WGMMA ? kMostStages : 0)) * kBarrierPairBytes;
    bytes = routing + (grouped ? 8 * kGroupedPairs + 16 : 0);
  }
};

}  // namespace bitfold::plan
