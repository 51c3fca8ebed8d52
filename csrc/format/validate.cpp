#include "format/validate.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "format/error.h"

namespace bitfold {
namespace {

void expect(bool holds, const char* fault) {
  if (!holds) throw Error(BITFOLD_DAMAGED, std::string("the pack is damaged: ") + fault);
}

u32 word_at(const u8* bytes, u64 index) {
  u32 word;
  std::memcpy(&word, bytes + 4 * index, 4);
  return word;
}

bool all_zero(const u8* begin, const u8* end) {
  return std::all_of(begin, end, [](u8 byte) { return byte == 0; });
}

Header read_header(const u8* pack, u64 bytes) {
  Header header;
  expect(bytes >= sizeof header, "it is shorter than a header");
  std::memcpy(&header, pack, sizeof header);
  expect(header.magic == kMagic, "it does not begin with BFLD");
  if (header.version > BITFOLD_FORMAT_VERSION) {
    throw Error(BITFOLD_NEWER_FORMAT, "the pack has format version " + std::to_string(header.version) +
                                          " and this library reads up to " + std::to_string(BITFOLD_FORMAT_VERSION) +
                                          "; upgrade Bitfold");
  }
  expect(header.version != 0, "its format version is 0");
  expect(header.layout >= BITFOLD_LAYOUT_COMPACT && header.layout <= BITFOLD_LAYOUT_PLAIN, "its layout is unknown");
  const u32 flags = header.layout == BITFOLD_LAYOUT_PLAIN  ? 0
                    : header.layout == BITFOLD_LAYOUT_FAST ? kColumnShifts | kZeroSymbol
                                                           : kColumnShifts;
  expect((header.flags & ~flags) == 0, "it has flags that its layout does not allow");
  expect(all_zero(pack + offsetof(Header, reserved), pack + sizeof header), "its header's reserved bytes are not zero");
  expect(header.rows < kDimensionLimit && header.cols < kDimensionLimit, "it claims 2^31 rows or columns, or more");
  expect(header.bytes == bytes, "its size is not the one in its header");
  return header;
}

void check_plain(const u8* pack, const Header& header) {
  expect(header.bytes == plain_bytes(i64(header.rows), i64(header.cols)), "its size does not fit its shape");
  expect(header.max_side == 0, "max_side is not that of its largest coded tile");
  expect(all_zero(pack + sizeof header + 2 * header.rows * header.cols, pack + header.bytes), "its tail is not zero");
}

void check_table(const u8* table) {
  for (int i = 0; i < kTableEntries; ++i) {
    const u32 length = word_at(table, i) & ~kExponents;
    expect(length >= 1 && length <= kLongestCode, "an entry of its code table is malformed");
  }
}

void check_patches(const u8* patches, u32 count, int steps) {
  int previous = -1;
  for (const u8* patch = patches; patch < patches + 4 * count; patch += 4) {
    expect(patch[1] < kLanes && patch[3] < steps * kPairs, "a patch lies outside its tile");
    const int position = patch[3] * kLanes + patch[1];
    expect(position > previous, "a tile's patches are out of order");
    previous = position;
  }
}

void check_compact_side(const u8* side, u32 words, int steps) {
  expect(words >= kSideHeadWords && words - kSideHeadWords >= side[2], "a tile is too short for its head and patches");
  const int slope = side[0] | side[1] << 8;
  const u32 patches = side[2];
  const u8* deltas = side + 3;
  int least_step = 0;
  for (int lane = 0; lane < kLanes; ++lane) least_step = std::min(least_step, deltas[lane + 1] - deltas[lane]);
  expect(slope + least_step >= 0, "a tile's lane starts decrease");
  expect(kLanes * slope + deltas[kLanes] - deltas[0] <= 32 * int(words - kSideHeadWords - patches),
         "a tile's lanes run past its codes");
  check_patches(side + 4 * (words - patches), patches, steps);
}

void check_tiled(const u8* pack, const Header& header) {
  const int layout = header.layout;
  expect(header.rows && header.cols, "it has tiles but no weights");
  const Geometry geometry(i64(header.rows), i64(header.cols), layout, header.flags);
  // Only after this are the geometry's byte offsets free of overflow.
  expect(u64(geometry.strips) * geometry.steps < kStepLimit, "it claims 2^34 weights or more");
  expect(geometry.pack_bytes(0) <= header.bytes, "it is too short for its shape");

  const u8* offsets = pack + geometry.offsets;
  const u64 tiles = u64(geometry.strips) * geometry.tiles;
  const u32 side_words = word_at(offsets, tiles);
  expect(word_at(offsets, 0) == 0, "its first offset is not 0");
  expect(geometry.pack_bytes(side_words) == header.bytes, "its size does not fit its last offset");
  expect(all_zero(offsets + 4 * (tiles + 1), pack + geometry.planes), "the gap before its planes is not zero");
  expect(all_zero(pack + geometry.sides + 4 * u64(side_words), pack + header.bytes), "its guard is not zero");

  if (layout == BITFOLD_LAYOUT_COMPACT) {
    check_table(pack + geometry.table);
  } else {
    expect(*std::max_element(pack + geometry.row_bytes, pack + geometry.column_shifts) <= kHighestBase,
           "a row byte is above 120");
  }

  u32 max_side = 0;
  for (u64 tile = 0; tile < tiles; ++tile) {
    const u32 begin = word_at(offsets, tile), end = word_at(offsets, tile + 1);
    expect(begin <= end && end <= side_words, "its offsets are out of order");
    const u32 words = end - begin;
    const int steps = geometry.steps_in(u32(tile % geometry.tiles));
    if (words == raw_side_words(layout, steps)) continue;
    expect(words < raw_side_words(layout, steps) && words <= max_coded_side_words(layout), "a tile is too long");
    const u8* side = pack + geometry.sides + 4 * u64(begin);
    if (layout == BITFOLD_LAYOUT_COMPACT) {
      check_compact_side(side, words, steps);
    } else {
      check_patches(side, words, steps);
    }
    max_side = std::max(max_side, words);
  }
  expect(header.max_side == max_side, "max_side is not that of its largest coded tile");
}

}  // namespace

bitfold_matrix validate(const void* data, u64 bytes) {
  const u8* pack = static_cast<const u8*>(data);
  const Header header = read_header(pack, bytes);
  if (header.layout == BITFOLD_LAYOUT_PLAIN) {
    check_plain(pack, header);
  } else {
    check_tiled(pack, header);
  }
  return describe(header, data, BITFOLD_HOST);
}

}  // namespace bitfold
