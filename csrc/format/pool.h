// Finds tokens in a checked pool of KV pages, and reads and writes their octets. Compiles for host and device.
#pragma once

#include "format/page.h"

namespace bitfold::kv {

// A token in the pool, in a plain tail, or nowhere.
struct Place {
  u8* page;
  i64 id;  // of a page in the pool
  int token;
  bool packed;
};

struct Pool : bitfold_kv_pool {
  BITFOLD_HD bool packed() const { return layout == BITFOLD_LAYOUT_FAST; }
  BITFOLD_HD Shape shape() const { return {head_size, packed()}; }
  BITFOLD_HD int sheets() const { return heads * shape().sheets(); }
  BITFOLD_HD bool holds(i64 id) const { return id >= 0 && id < page_count; }
  BITFOLD_HD u8* page(i64 id) const { return static_cast<u8*>(pages) + id * page_stride; }

  BITFOLD_HD Place place(i64 id, int token) const { return {holds(id) ? page(id) : nullptr, id, token, packed()}; }
  BITFOLD_HD Place slot(i64 number) const {
    return place(number < 0 ? -1 : number / kPageTokens, number % kPageTokens);
  }

  BITFOLD_HD u32* backstop_record(i64 id, int sheet, int token) const {
    return backstop + ((id * sheets() + sheet) * kPageTokens + token) * shape().record_words();
  }

  // Word `word` of a spilled token's corrections. NULL only for bytes that no writer made.
  BITFOLD_HD const u32* correction(i64 id, int sheet, int token, u64 start, int word) const {
    if (!backstop) return start + word < u64(spill_words) ? spill + start + word : nullptr;
    const u64 used = *spill_used;
    const bool in_ring = used < kSpillPlaces && used - start - 1 < u64(spill_words);
    return in_ring ? spill + ((start + word) & (spill_words - 1)) : backstop_record(id, sheet, token) + word;
  }

  // Whether the record that starts at this word of the spill can be kept.
  BITFOLD_HD bool keeps(u64 start) const { return backstop || start + shape().record_words() <= u64(spill_words); }

  BITFOLD_HD void keep_correction(const Place& at, int sheet, u64 start, int word, u32 corrections) const {
    if (backstop) backstop_record(at.id, sheet, at.token)[word] = corrections;
    if (spill_words) spill[backstop ? (start + word) & (spill_words - 1) : start + word] = corrections;
  }
};

// The sequences of a step. With tails, a sequence's unfinished page is there, and it has one query.
struct Batch : bitfold_kv_batch {
  u8* tails;

  BITFOLD_HD int capacity() const { return table_width * kPageTokens + (tails ? kPageTokens - 1 : 0); }
  BITFOLD_HD int length(int sequence) const {
    const int given = lengths[sequence];
    return given < 0 ? 0 : given < capacity() ? given : capacity();
  }
  BITFOLD_HD int first_query(int sequence) const { return query_starts ? query_starts[sequence] : sequence; }
  BITFOLD_HD int queries(int sequence) const {
    const int given = first_query(sequence + 1) - first_query(sequence);
    return given < 0 ? 0 : given;
  }
  BITFOLD_HD int entry(int sequence, int page) const { return table[sequence * table_stride + page]; }
  BITFOLD_HD u8* tail(const Pool& pool, int sequence) const {
    return tails + i64(sequence) * pool.heads * Shape{pool.head_size, false}.head_bytes();
  }

  BITFOLD_HD Place place(const Pool& pool, int sequence, int position) const {
    const int end = length(sequence), page = position / kPageTokens, token = position % kPageTokens;
    if (position >= end) return {};
    if (tails && page == end / kPageTokens) return {tail(pool, sequence), -1, token, false};
    return pool.place(entry(sequence, page), token);
  }
};

// Keys and values that are to be stored.
struct Tokens {
  bitfold_kv_states keys, values;

  BITFOLD_HD const u16* octet(Shape shape, int sequence, int token, int sheet, int side, int octet) const {
    const bitfold_kv_states states = side == kKeys ? keys : values;
    return states.data + sequence * states.sequence_stride + token * states.token_stride +
           sheet / shape.sheets() * states.head_stride + sheet % shape.sheets() * kWidestSheet + octet * kOctet;
  }
};

// One token's part of one sheet.
class Row {
 public:
  BITFOLD_HD Row(const Pool& pool, const Place& place, int sheet)
      : shape_{pool.head_size, place.packed}, bytes_(place.page + sheet * shape_.sheet_bytes()), token_(place.token) {}

  BITFOLD_HD TokenHeader& header() const { return reinterpret_cast<TokenHeader*>(bytes_ + shape_.headers())[token_]; }
  BITFOLD_HD Octet& plain(int side, int octet) const { return at<Octet>(position(side, octet).plain()); }

  BITFOLD_HD void store(int side, int octet, const SplitOctet& split, u32 base) const {
    const Position where = position(side, octet);
    at<LowBytes>(where.low()) = {split.low[0], split.low[1]};
    at<u32>(where.nibbles()) = split.nibbles(base);
  }

  BITFOLD_HD Octet load(int side, int octet, u32 base, u32 corrections) const {
    const Position where = position(side, octet);
    const LowBytes low = at<LowBytes>(where.low());
    return SplitOctet::decode(low.first, low.second, at<u32>(where.nibbles()), base * kEachByte, corrections).joined();
  }

 private:
  struct alignas(8) LowBytes {
    u32 first, second;
  };

  BITFOLD_HD Position position(int side, int octet) const { return Position::of(shape_, side, token_, octet); }
  template <class T>
  BITFOLD_HD T& at(int offset) const {
    return *reinterpret_cast<T*>(bytes_ + offset);
  }

  Shape shape_;
  u8* bytes_;
  int token_;
};

// What a token that the spill had no room for is stored as.
BITFOLD_HD SplitOctet lost_octet() { return SplitOctet::of({{kNanPair, kNanPair, kNanPair, kNanPair}}); }

BITFOLD_HD Octet read_octet(const Pool& pool, const Place& place, int sheet, int side, int octet) {
  if (!place.page) return {};
  const Row row(pool, place, sheet);
  if (!place.packed) return row.plain(side, octet);
  const TokenHeader header = row.header();
  u32 corrections = 0;
  if (header.spilled()) {
    const u32* word =
        pool.correction(place.id, sheet, place.token, header.payload(), side * pool.shape().octets() + octet);
    corrections = word ? *word : 0;
  } else if (header.payload()) {
    BITFOLD_UNROLL
    for (int i = 0; i < kPatches; i++) {
      const Patch patch = header.patch(i);
      if (patch.side() == side && patch.octet() == octet) corrections ^= patch.corrections();
    }
  }
  return row.load(side, octet, header.base(side), corrections);
}

BITFOLD_HD bool unmasked(const bitfold_attention& attention, int sequence, int token) {
  return !attention.mask || (token < attention.mask_stride && attention.mask[sequence * attention.mask_stride + token]);
}

// The first token that a query sees, if its own is the last before `end`.
BITFOLD_HD int first_seen(const bitfold_attention& attention, int end) {
  return attention.window && end > attention.window ? end - attention.window : 0;
}

}  // namespace bitfold::kv
