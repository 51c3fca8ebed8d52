// Measures or writes one tile. A host thread and a warp run this same code, and so give the same bytes.
#pragma once

#include "format/encode_compact.h"
#include "format/encode_fast.h"

namespace bitfold::encoder {

// The memory of one thread or warp. `Layout` is Compact or Fast.
template <class Layout>
struct Scratch {
  Tile tile;
  Layout layout;
};

template <class Layout, bool kWrite>
BITFOLD_HD void encode_tile(const Job& job, i64 number, Scratch<Layout>& scratch) {
  const Geometry& geometry = job.geometry;
  const u32 strip = u32(number) / geometry.tiles, place = u32(number) % geometry.tiles;
  const int steps = geometry.steps_in(place);
  load_tile(job, i64(strip) * kStripRows, i64(place) * kTileCols, steps, scratch.tile);

  const u32 coded_words = scratch.layout.template measure<kWrite>(job, scratch.tile, steps);
  const u32 raw_words = raw_side_words(Layout::kLayout, steps);
  const bool raw = coded_words >= raw_words || coded_words > max_coded_side_words(Layout::kLayout);
  const u32 words = raw ? raw_words : coded_words;

  if (!kWrite) {
    once([&] { job.offsets[number + 1] = words; });
  } else if (job.offsets[number + 1] - job.offsets[number] != words) {
    once([&] { *job.changed = 1; });
  } else {
    const u64 first_step = u64(strip) * geometry.steps + u64(place) * kTileSteps;
    u32* planes = reinterpret_cast<u32*>(job.pack + geometry.planes + first_step * step_bytes(Layout::kLayout));
    u32* side = reinterpret_cast<u32*>(job.pack + geometry.sides) + job.offsets[number];
    scratch.layout.write(job, scratch.tile, steps, raw, planes, side);
  }
}

}  // namespace bitfold::encoder
