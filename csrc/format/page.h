// A page of the KV cache, as docs/internals/kv-cache.md gives it. Compiles for host and device.
#pragma once

#include "bitfold_decoding.h"
#include "format/fragment.h"

namespace bitfold::kv {

constexpr int kPageTokens = BITFOLD_PAGE_TOKENS;
constexpr int kLargestHead = 256;
constexpr int kKeys = 0, kValues = 1;  // a token's two sides

constexpr int kOctet = 8;  // channels
constexpr int kStepChannels = 64;
constexpr int kLaneOctets = 4;  // of one step
constexpr int kStepOctets = kLanes * kLaneOctets;
constexpr int kWidestSheet = 128;
constexpr int kVectorBytes = 16 * kLanes;  // what a warp reads with one load
static_assert(kStepOctets * kOctet == kPageTokens * kStepChannels);

constexpr u32 kHighestBase = 120;
constexpr int kBasesTried = 4;
constexpr int kPatches = 4;
constexpr int kPatchBits = 12;
constexpr int kPayloadShift = 16;
constexpr u64 kSpilled = 0x80;
constexpr u64 kSpillPlaces = u64(1) << 48;
static_assert(kPayloadShift + kPatches * kPatchBits == 64);

constexpr u32 kEachByte = 0x01010101;
constexpr u32 kSymbols = 0x87878787;  // of a high byte: the sign, and the top modulo 8
constexpr u32 kNanPair = 0x7FC07FC0;

// The sizes that follow from a head's. A head of 256 channels is two sheets.
struct Shape {
  int head_size;
  bool packed;

  BITFOLD_HD constexpr int channels() const { return head_size < kWidestSheet ? head_size : kWidestSheet; }
  BITFOLD_HD constexpr int sheets() const { return head_size > kWidestSheet ? 2 : 1; }
  BITFOLD_HD constexpr int octets() const { return channels() / kOctet; }
  BITFOLD_HD constexpr int record_words() const { return 2 * octets(); }
  BITFOLD_HD constexpr int steps() const { return channels() / kStepChannels; }  // of one side
  BITFOLD_HD constexpr int step_bytes() const { return (packed ? 3 : 4) * kVectorBytes; }
  BITFOLD_HD constexpr int headers() const { return 2 * steps() * step_bytes(); }
  BITFOLD_HD constexpr int sheet_bytes() const { return headers() + (packed ? 8 * kPageTokens : 0); }
  BITFOLD_HD constexpr int head_bytes() const { return sheets() * sheet_bytes(); }
};

// Where an octet lies in a sheet. A lane's share is its part of the A operand of an mma: keys have their tokens as the
// rows, and values as the columns.
struct Position {
  int step, lane, index;

  BITFOLD_HD static constexpr Position of(Shape shape, int side, int token, int octet) {
    const int step = side * shape.steps() + octet / 8;
    if (side == kKeys) return {step, token % 8 * 4 + octet % 4, octet / 4 % 2 * 2 + token / 8};
    return {step, octet % 8 * 4 + token / 2 % 4, token / 8 * 2 + token % 2};
  }
  BITFOLD_HD constexpr int plain() const { return (4 * step + index) * kVectorBytes + 16 * lane; }
  BITFOLD_HD constexpr int low() const { return (3 * step + index / 2) * kVectorBytes + 16 * lane + index % 2 * 8; }
  BITFOLD_HD constexpr int nibbles() const { return (3 * step + 2) * kVectorBytes + 16 * lane + 4 * index; }
};

// The token of a lane's octet number `index`, in any step.
BITFOLD_HD constexpr int token_at(int side, int lane, int index) {
  return side == kKeys ? lane / 4 + index % 2 * 8 : lane % 4 * 2 + index % 2 + index / 2 * 8;
}

// Eight neighbouring channels of one token.
struct alignas(16) Octet {
  u32 pairs[4];
};

// An octet's low bytes and its high bytes.
struct SplitOctet {
  u32 low[2], high[2];

  BITFOLD_HD static SplitOctet of(const Octet& octet) {
    const u32* p = octet.pairs;
    return {{pick_bytes<0x6420>(p[0], p[1]), pick_bytes<0x6420>(p[2], p[3])},
            {pick_bytes<0x7531>(p[0], p[1]), pick_bytes<0x7531>(p[2], p[3])}};
  }

  // `bases` has the base in each byte.
  BITFOLD_HD static SplitOctet decode(u32 low0, u32 low1, u32 nibbles, u32 bases, u32 corrections) {
    return {{low0, low1},
            {((nibbles & kSymbols) + bases) ^ (corrections & ~kSymbols),
             ((rotate_left(nibbles, 4) & kSymbols) + bases) ^ (rotate_left(corrections, 4) & ~kSymbols)}};
  }

  BITFOLD_HD Octet joined() const {
    return {{pick_bytes<0x5140>(low[0], high[0]), pick_bytes<0x7362>(low[0], high[0]),
             pick_bytes<0x5140>(low[1], high[1]), pick_bytes<0x7362>(low[1], high[1])}};
  }

  BITFOLD_HD u32 highest_top() const {
    u32 highest = 0;
    BITFOLD_UNROLL
    for (int c = 0; c < kOctet; c++) {
      const u32 top = high[c / 4] >> c % 4 * 8 & 127;
      highest = top > highest ? top : highest;
    }
    return highest;
  }

  BITFOLD_HD u32 nibbles(u32 base) const {
    const auto symbols = [&](u32 word) {
      return blend<0x80808080>(word, (word | 0x80808080) - base * kEachByte) & kSymbols;
    };
    return symbols(high[0]) | rotate_left(symbols(high[1]), 28);
  }

  // A symbol is kept modulo 8, so an outlier decodes with only the four high bits of its top wrong.
  BITFOLD_HD u32 corrections(u32 base) const {
    const SplitOctet decoded = decode(0, 0, nibbles(base), base * kEachByte, 0);
    return (high[0] ^ decoded.high[0]) | rotate_left(high[1] ^ decoded.high[1], 28);
  }

  BITFOLD_HD u32 outliers(u32 base) const {
    const auto outside = [&](u32 word) {  // bit 7 of a byte, unless its top less the base is 0 to 7
      const u32 above = (word | 0x80808080) - base * kEachByte;
      return (((above & 0x78787878) + 0x78787878) | ~above) & 0x80808080;
    };
    return ((outside(high[0]) >> 7) + (outside(high[1]) >> 7)) * kEachByte >> 24;
  }
};

// The writer tries the window that ends at a row's largest value, and the next few below it.
BITFOLD_HD constexpr u32 base_tried(u32 highest_top, int trial) {
  return highest_top > u32(7 + trial) ? highest_top - 7 - trial : 0;
}

// An octet's outliers under each base tried, a byte each, so that a row's can be summed in one word.
BITFOLD_HD u32 count_outliers(const SplitOctet& octet, u32 highest_top) {
  u32 counts = 0;
  BITFOLD_UNROLL
  for (int trial = 0; trial < kBasesTried; trial++)
    counts |= octet.outliers(base_tried(highest_top, trial)) << 8 * trial;
  return counts;
}

// The first base that leaves a row the fewest outliers.
struct Choice {
  u32 base, outliers;

  BITFOLD_HD static Choice of(u32 highest_top, u32 counts) {
    Choice best{base_tried(highest_top, 0), counts & 255};
    BITFOLD_UNROLL
    for (int trial = 1; trial < kBasesTried; trial++) {
      const u32 outliers = counts >> 8 * trial & 255;
      if (outliers < best.outliers) best = {base_tried(highest_top, trial), outliers};
    }
    return best;
  }
};

// How far a channel's correction is rotated in its octet's word.
BITFOLD_HD constexpr u32 correction_shift(u32 channel) { return (channel % 4 * 8 + 35 - channel / 4 % 2 * 4) % 32; }

// One outlier's correction. A patch of zeros changes nothing.
struct Patch {
  u32 bits;

  BITFOLD_HD int side() const { return bits >> 11; }
  BITFOLD_HD int octet() const { return bits >> 7 & 15; }
  BITFOLD_HD u32 corrections() const { return rotate_left(bits & 15, correction_shift(bits >> 4)); }
};

// What describes one token in a packed sheet: two bases, and either patches or a place in the spill.
struct TokenHeader {
  u64 bits;

  BITFOLD_HD u32 bases() const { return u32(bits) & 0x7F7F; }
  BITFOLD_HD u32 base(int side) const { return bases() >> 8 * side & 255; }
  BITFOLD_HD bool spilled() const { return bits & kSpilled; }
  BITFOLD_HD u64 payload() const { return bits >> kPayloadShift; }
  BITFOLD_HD Patch patch(int i) const { return {u32(payload() >> i * kPatchBits) & ((1 << kPatchBits) - 1)}; }

  BITFOLD_HD static TokenHeader of(u32 key_base, u32 value_base, bool spilled, u64 payload) {
    return {key_base | value_base << 8 | (spilled ? kSpilled : 0) | payload << kPayloadShift};
  }
};

// Puts an octet's patches before those in `payload`, which must have room for them.
BITFOLD_HD u64 add_patches(u64 payload, u32 corrections, int side, int octet) {
  for (int c = kOctet - 1; c >= 0 && corrections; c--) {
    const u32 flip = rotate_left(corrections, 32 - correction_shift(c)) & 15;
    if (flip) payload = payload << kPatchBits | side << 11 | (octet * kOctet + c) << 4 | flip;
  }
  return payload;
}

}  // namespace bitfold::kv
