// Brings a warp the tiles of two neighbouring strips, and decodes them side by side. It is for a caller that spends
// long on each step, so planes come only a step ahead, and the next sides land in the same slots during the last step.
#pragma once

#include "cuda/codec/tile_reader.cuh"

namespace bitfold::cuda {

template <int kLayout>
class TwinReader {
 public:
  using Decoder = TileDecoder<kLayout, SharedMemory>;
  using Pairs = u32[2][kPairs];
  static constexpr int kPieces = Decoder::kRounds + 1;

  // `slots` is this warp's two slots of `slot_bytes`. A tile's id is that of the upper strip.
  __device__ __forceinline__ TwinReader(const PackView& pack, u32 table, u32 slots, u32 slot_bytes, TileId first)
      : pack_(pack),
        decoders_{{{table + lane_index() * 4}, lane_index(), pack.flags},
                  {{table + lane_index() * 4}, lane_index(), pack.flags}},
        slots_(slots),
        slot_bytes_(slot_bytes),
        tile_(first) {
    look_up(first);
    load_planes(first, 0);
    fetch(first);
  }

  // Decodes a tile, calling use(ordinary, step, pairs, meanwhile). That calls meanwhile(piece) for each of kPieces, in
  // order. `next` is the tile after this one. Unless the caller says `whole`, a tile does not count as ordinary.
  template <class Use>
  __device__ __forceinline__ void read(TileId next, bool whole, Use&& use) {
    wait_for_copies();
    __syncwarp();
    u32 from[2];
#pragma unroll
    for (u32 i = 0; i < 2; i++) {
      const Side side = side_of(i);
      from[i] = side.from;
      decoders_[i].open(side_in_slot(slot(i), side.from), side.words, of_strip(tile_, i).steps,
                        load_shared_u16(slot(i) + lane_index() / 4 * 2));
    }
    look_up(next);

    if (whole && decoders_[0].ordinary() && decoders_[1].ordinary()) {
      run_ordinary(next, use);
    } else {
#pragma unroll 1
      for (int step = 0; step < kTileSteps; step++) {
        Pairs pairs;
#pragma unroll
        for (u32 i = 0; i < 2; i++) decoders_[i].decode(step, planes_[i], SlowPath{pack_, from[i], slot(i)}, pairs[i]);
        const bool last = step + 1 == kTileSteps;
        if (step == 1) prefetch(next);
        if (last) fetch(next);
        load_planes(last ? next : tile_, (step + 1) % kTileSteps);
        use(std::false_type(), step, pairs, [](int) {});
      }
    }
    tile_ = next;
  }

 private:
  struct Side {
    u32 from, words;
  };

  struct SlowPath {
    const PackView& pack;
    u32 from, slot;

    template <int kWords>
    __device__ __forceinline__ void read_raw(int step, int, u32 lane, u32 (&words)[kWords]) const {
      read_raw_step(pack.sides + opaque(from), step, lane, words);
    }
    __device__ __forceinline__ u32 column_shifts() const { return opaque(slot) + pack.slot_shifts; }
  };

  // The next step's look-ups are under way while the caller hands this one on.
  template <class Use>
  __device__ __forceinline__ void run_ordinary(TileId next, Use&& use) {
    Pairs even, odd;
    u32 first_step = of_strip(tile_, 0).first_step;
    const auto decode = [&](Pairs& pairs, int piece, bool more = true) {
#pragma unroll
      for (u32 i = 0; i < 2; i++) {
        if (piece + 1 < kPieces) {
          decoders_[i].look_up(piece, pairs[i]);
        } else {
          decoders_[i].end_step(planes_[i], pairs[i]);
          if (more) stream_plane<kLayout>(planes_[i], pack_, first_step + 1 + i * pack_.steps, 0, true);
        }
      }
      first_step += piece + 1 == kPieces;
    };
    const auto patch = [&](int step, Pairs& pairs) {
      if (__builtin_expect(!(decoders_[0].has_patches(step) | decoders_[1].has_patches(step)), 1)) return;
#pragma unroll
      for (u32 i = 0; i < 2; i++) decoders_[i].apply_patches(step, pairs[i]);
    };
#pragma unroll
    for (int piece = 0; piece < kPieces; piece++) decode(even, piece);
    patch(0, even);
#pragma unroll 1
    for (int step = 0; step + 2 < kTileSteps; step += 2) {
      use(std::true_type(), step, even, [&](int piece) { decode(odd, piece); });
      patch(step + 1, odd);
      if (step == 0) prefetch(next);
      use(std::true_type(), step + 1, odd, [&](int piece) { decode(even, piece); });
      patch(step + 2, even);
    }
    use(std::true_type(), kTileSteps - 2, even, [&](int piece) { decode(odd, piece, false); });
    patch(kTileSteps - 1, odd);
    fetch(next);
    use(std::true_type(), kTileSteps - 1, odd, [&](int piece) {
      if (piece == 0) load_planes(next, 0);
    });
  }

  __device__ __forceinline__ u32 slot(u32 i) const { return slots_ + i * slot_bytes_; }
  __device__ __forceinline__ Located of_strip(TileId id, u32 i) const { return locate(pack_, {id.strip + i, id.tile}); }

  // Lanes 0 and 1 take the upper side's start and end, and 2 and 3 the lower's.
  __device__ __forceinline__ void look_up(TileId id) {
    const Located tile = of_strip(id, lane_index() / 2 % 2);
    offset_ = tile.steps > 0 ? __ldg(pack_.offsets + tile.number + lane_index() % 2) : 0;
  }

  __device__ __forceinline__ Side side_of(u32 i) const {
    const u32 from = __shfl_sync(kWholeWarp, offset_, 2 * i);
    return {from, __shfl_sync(kWholeWarp, offset_, 2 * i + 1) - from};
  }

  // Half of the lanes send each strip's planes and side to L2.
  __device__ __forceinline__ void prefetch(TileId id) const {
    const u32 i = lane_index() / 16, first = lane_index() % 16 * 128;
    const Located tile = of_strip(id, i);
    const Side side = side_of(i);
    const u8* planes = pack_.planes + u64(tile.first_step) * step_bytes(kLayout);
#pragma unroll
    for (u32 at = 0; at < kTileSteps * step_bytes(kLayout); at += 16 * 128) {
      if (first + at < tile.steps * step_bytes(kLayout)) prefetch_line(planes + first + at);
    }
    if (first < 4 * side.words) prefetch_line(pack_.sides + side.from + first / 4);
  }

  __device__ __forceinline__ void fetch(TileId id) const {
    __syncwarp();
#pragma unroll
    for (u32 i = 0; i < 2; i++) {
      const Located tile = of_strip(id, i);
      const Side side = side_of(i);
      copy_side<kLayout>(pack_, slot(i), tile, side.from, side.words);
      copy_word_async(slot(i) + lane_index() * 4, pack_.row_bytes + (tile.strip * kStripRows + lane_index() * 4),
                      lane_index() < 4 && tile.steps > 0);
    }
    commit_copies();
  }

  __device__ __forceinline__ void load_planes(TileId id, int step) {
#pragma unroll
    for (u32 i = 0; i < 2; i++) {
      const Located tile = of_strip(id, i);
      stream_plane<kLayout>(planes_[i], pack_, tile.first_step + step, 0, step < tile.steps);
    }
  }

  const PackView& pack_;
  Decoder decoders_[2];
  u32 slots_, slot_bytes_, offset_;
  TileId tile_;
  LanePlane planes_[2] = {};
};

}  // namespace bitfold::cuda
