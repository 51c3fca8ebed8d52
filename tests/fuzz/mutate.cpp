// Blind mutation mostly hits the planes, where nothing can go wrong, or breaks the size. This aims at the fields that
// decoders trust, and keeps the sizes in agreement as a forger would.
#include <algorithm>
#include <cstring>
#include <random>
#include <vector>

#include "format/geometry.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

using namespace bitfold;

namespace {

void mutate_in_place(u8* data, size_t size) {
  if (size) LLVMFuzzerMutate(data, size, size);
}

// Grows or shrinks a tile's side at some word of it. Returns the pack's new size.
size_t resize_side(u8* data, size_t most, const bitfold_matrix& matrix, u32 tile, std::minstd_rand& random) {
  const Geometry geometry(matrix);
  const u32 tiles = geometry.strips * geometry.tiles;
  u32* offsets = reinterpret_cast<u32*>(data + geometry.offsets);
  const auto raw_words = [&](u32 i) { return raw_side_words(matrix.layout, geometry.steps_in(i % geometry.tiles)); };
  const u32 before = offsets[tile + 1] - offsets[tile];
  const u32 choices[] = {before + 1, before - 1, raw_words(tile), u32(random() % 16),
                         u32(random() % (raw_words(tile) + 2))};
  const u32 after = choices[random() % 5], total = offsets[tiles] + after - before;
  if (after > 2048 || geometry.pack_bytes(total) > most) return matrix.bytes;

  const u32* old = reinterpret_cast<const u32*>(data + geometry.sides);
  std::vector<u32> sides(old, old + offsets[tiles]);
  const auto at = sides.begin() + offsets[tile] + random() % (std::min(before, after) + 1);
  if (after < before) {
    sides.erase(at, at + (before - after));
  } else {
    sides.insert(at, after - before, random() % 2 ? 0 : u32(random()));
  }

  Header* header = reinterpret_cast<Header*>(data);
  header->bytes = geometry.pack_bytes(total);
  std::memset(data + geometry.sides, 0, header->bytes - geometry.sides);
  std::copy(sides.begin(), sides.end(), reinterpret_cast<u32*>(data + geometry.sides));
  for (u32 i = tile; i < tiles; ++i) offsets[i + 1] += after - before;
  header->max_side = 0;
  for (u32 i = 0; i < tiles; ++i) {
    const u32 words = offsets[i + 1] - offsets[i];
    if (words != raw_words(i)) header->max_side = std::max(header->max_side, words);
  }
  return header->bytes;
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  std::minstd_rand random(seed);
  bitfold_matrix matrix;
  if (random() % 16 == 0 || bitfold_validate(data, size, &matrix) != BITFOLD_OK ||
      matrix.layout == BITFOLD_LAYOUT_PLAIN) {
    return LLVMFuzzerMutate(data, size, most);
  }
  const Geometry geometry(matrix);
  const u32 tile = random() % (geometry.strips * geometry.tiles);
  const u32* offsets = reinterpret_cast<const u32*>(data + geometry.offsets) + tile;
  u8* side = data + geometry.sides + 4 * offsets[0];
  const size_t side_bytes = 4 * (offsets[1] - offsets[0]), end_bytes = std::min<size_t>(side_bytes, 4 * kSideHeadWords);
  Header* header = reinterpret_cast<Header*>(data);
  switch (random() % 10) {
    case 0:
      mutate_in_place(data + offsetof(Header, layout), offsetof(Header, reserved) - offsetof(Header, layout));
      break;
    case 1:
      header->rows = geometry.strips * kStripRows - random() % kStripRows;
      header->cols = geometry.steps * kStepCols - random() % kStepCols;
      break;
    case 2:
      mutate_in_place(data + geometry.table, geometry.offsets - geometry.table);
      break;
    case 3:
      mutate_in_place(data + geometry.offsets, 4 * (geometry.strips * geometry.tiles + 1));
      break;
    case 4:
      mutate_in_place(side, end_bytes);
      break;
    case 5:
      mutate_in_place(side + side_bytes - end_bytes, end_bytes);
      break;
    case 6:
      mutate_in_place(side, side_bytes);
      break;
    case 7:  // chains run furthest when every code is long, from the very start or end of the codes
      if (matrix.layout == BITFOLD_LAYOUT_COMPACT && side_bytes) {
        std::fill_n(reinterpret_cast<u32*>(data + geometry.table), kTableEntries,
                    random() % 2 ? 13 : 1 + random() % 13);
        if (random() % 2) std::memset(side, 0, end_bytes);
      }
      break;
    default:
      return resize_side(data, most, matrix, tile, random);
  }
  return size;
}
