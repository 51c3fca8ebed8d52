// Brings a warp its tiles and decodes them. Planes go straight from L2 to registers; only sides, which lanes read at
// their own pace, pass through shared memory. Warps never wait for one another here.
#pragma once

#include "cuda/codec/pack_view.cuh"
#include "plan/shared_layout.h"

namespace bitfold::cuda {

// Starts copying a tile's side and column shifts to a slot. A raw side goes only as far as L2.
template <int kLayout>
__device__ __forceinline__ void copy_side(const PackView& pack, u32 slot, const Located& tile, u32 from, u32 words) {
  const bool raw = words == raw_side_words(kLayout, tile.steps);
  const int end = raw ? 0 : (words + from % 4) * 4 - lane_index() * 16;
  const u32* source = pack.sides + ((from & ~3u) + lane_index() * 4);
  const u32 to = slot + plan::kSlotSide + lane_index() * 16;
  copy_async_below<0>(to, source, end);
  if constexpr (kLayout == BITFOLD_LAYOUT_COMPACT) {
    copy_async_below<512>(to, source, end);
    copy_async_below<1024>(to, source, end);
    copy_async_below<1536>(to, source, end);
    copy_async_below<2048>(to, source, end);
  }
  if (__builtin_expect(!raw && !(pack.flags & kColumnShifts), 1)) return;
  const u32 lane = opaque(lane_index());
  if (raw && lane * 32 < words) prefetch_line(pack.sides + from + lane * 32);
  if (pack.flags & kColumnShifts) {
    const u32 col = (tile.number - tile.strip * pack.tiles) * kTileCols + lane * 16;
    copy_async_below<0>(slot + pack.slot_shifts + lane * 16, pack.column_shifts + col,
                        tile.steps * kStepCols - lane * 16);
  }
}

// Asks for a lane's share of the plane of step `first_step + i`, for a constant `i`.
template <int kLayout>
__device__ __forceinline__ void stream_plane(LanePlane& plane, const PackView& pack, u32 first_step, int i,
                                             bool wanted) {
  constexpr int kVectors = step_bytes(kLayout) / 16;
  const uint4* low =
      reinterpret_cast<const uint4*>(pack.planes) + (first_step * kVectors + lane_index()) + i * kVectors;
  stream_in(plane.low, low, wanted);
  if constexpr (kLayout == BITFOLD_LAYOUT_FAST) {
    stream_in(plane.nibbles, reinterpret_cast<const uint2*>(low + kLanes) - lane_index(), wanted);
  }
}

// Three tiles are under way at once: one is decoded, the next one's side and planes are fetched, and the third one's
// offsets are looked up.
//
// The compiler gives all plain loads of a loop one scoreboard, so using any of them waits for the latest. Planes are
// therefore asked for two steps at a time, right after the first use of the two before, and nothing else is a plain
// load.
// `kPrefetch` also sends the next tile's planes to L2, which helps a product and slows a kernel that writes as much.
template <int kLayout, bool kPrefetch>
class TileReader {
 public:
  // `slots` is this warp's two slots of `slot_bytes`.
  __device__ __forceinline__ TileReader(const PackView& pack, u32 table, u32 slots, u32 slot_bytes, TileId first,
                                        TileId second)
      : pack_(pack),
        decoder_({table + lane_index() * 4}, lane_index(), pack.flags),
        slot_(slots),
        both_slots_(2 * slots + slot_bytes),
        next_(locate(pack, first)) {
    uint2 offsets{};
    if (next_.steps > 0) offsets = {__ldg(pack.offsets + next_.number), __ldg(pack.offsets + next_.number + 1)};
    load_planes(next_.first_step, next_.steps);
    fetch(offsets, second, 2);
  }

  // Decodes the next tile, calling use(stage, i, pairs) for step 2 * stage + i. `third` is the tile after the next.
  // `pairs` stays untouched during the following step, so an asynchronous product may still be reading it.
  template <class Use>
  __device__ __forceinline__ void read(TileId third, Use&& use) {
    wait_for_copies();
    __syncwarp();
    const Fetched tile = fetched_;
    decoder_.open(side_in_slot(slot_, tile.from), tile.words, tile.steps,
                  load_shared_u16(slot_ + lane_index() / 4 * 2));
    const uint2 offsets = load_shared_x2(slot_ + kStripRows);
    slot_ = both_slots_ - slot_;
    fetch(offsets, third, 0);

    const auto run_tile = [&](const auto& slow_path) {
#pragma unroll 1
      for (int step = 0; step < kTileSteps; step += 2) {
        decoder_.decode(step, planes_[0], slow_path, pairs_[0]);
        const LanePlane second = planes_[1];
        const bool last = step + 2 == kTileSteps;
        load_planes(last ? fetched_.first_step : tile.first_step + step + 2,
                    last ? fetched_.steps : tile.steps - step - 2);
        use(step / 2, 0, pairs_[0]);
        decoder_.decode(step + 1, second, slow_path, pairs_[1]);
        use(step / 2, 1, pairs_[1]);
      }
    };
    if (decoder_.ordinary()) {
      run_tile(FastPath{});
    } else {
      run_tile(SlowPath{pack_, tile.from, slot_, both_slots_});
    }
  }

 private:
  static constexpr int kStepBytes = step_bytes(kLayout);

  struct Fetched {
    u32 first_step, from, words;
    int steps;
  };

  struct SlowPath {
    const PackView& pack;
    u32 from, next_slot, both_slots;

    template <int kWords>
    __device__ __forceinline__ void read_raw(int step, int, u32 lane, u32 (&words)[kWords]) const {
      read_raw_step(pack.sides + opaque(from), step, lane, words);
    }
    __device__ __forceinline__ u32 column_shifts() const { return both_slots - opaque(next_slot) + pack.slot_shifts; }
  };

  // Starts copying the next tile's row bytes, side and column shifts to the slot, with the offsets of the one after it.
  // Its planes from step `loaded` on go to L2.
  __device__ __forceinline__ void fetch(uint2 offsets, TileId after, int loaded) {
    const Located tile = next_;
    const u32 lane = lane_index(), from = tile.steps > 0 ? offsets.x : 0, words = tile.steps > 0 ? offsets.y - from : 0;
    fetched_ = {tile.first_step, from, words, tile.steps};
    next_ = locate(pack_, after);

    copy_side<kLayout>(pack_, slot_, tile, from, words);
    // Lanes 0 to 3 take the row bytes, and 4 and 5 the offsets.
    const u32 word = lane < 4 ? tile.strip * 4 : pack_.offsets_after_rows + next_.number - 4;
    copy_word_async(slot_ + lane * 4, reinterpret_cast<const u32*>(pack_.row_bytes) + (word + lane),
                    lane < 6 && (lane < 4 ? tile.steps : next_.steps) > 0);
    commit_copies();
    if (kPrefetch && tile.steps > loaded) {
      prefetch_run(pack_.planes + u64(tile.first_step + loaded) * kStepBytes, (tile.steps - loaded) * kStepBytes);
    }
  }

  __device__ __forceinline__ void load_planes(u32 first_step, int available) {
#pragma unroll
    for (int i = 0; i < 2; i++) stream_plane<kLayout>(planes_[i], pack_, first_step, i, i < available);
  }

  const PackView& pack_;
  TileDecoder<kLayout, SharedMemory> decoder_;
  u32 slot_, both_slots_;
  Located next_;
  Fetched fetched_;
  LanePlane planes_[2] = {};
  u32 pairs_[2][kPairs];
};

}  // namespace bitfold::cuda
