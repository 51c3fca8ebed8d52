// Writing and reading the KV cache's pages on the host.
#include <algorithm>
#include <cstring>

#include "cpu/kv/kv.h"
#include "cpu/threads.h"

namespace bitfold::cpu {

using namespace kv;

namespace {

constexpr int kMostOctets = kWidestSheet / kOctet;
constexpr double kPackingWork = 80, kReadingWork = 16;  // a value, in the thread pool's unit

Choice choose_base(const SplitOctet* octets, int count) {
  u32 highest = 0, counts = 0;
  for (int i = 0; i < count; i++) highest = std::max(highest, octets[i].highest_top());
  for (int i = 0; i < count; i++) counts += count_outliers(octets[i], highest);
  return Choice::of(highest, counts);
}

// Stores one token of one sheet. `source(side, octet)` gives its values.
template <class Source>
void store_row(const Pool& pool, const Place& place, int sheet, Source source) {
  const Row row(pool, place, sheet);
  const int octets = pool.shape().octets();
  const auto each = [&](auto body) {
    for (int side : {kValues, kKeys}) {  // backwards, as `add_patches` goes
      for (int octet = octets - 1; octet >= 0; octet--) body(side, octet);
    }
  };
  if (!place.packed) return each([&](int side, int octet) { row.plain(side, octet) = source(side, octet); });

  SplitOctet split[2][kMostOctets];
  each([&](int side, int octet) { split[side][octet] = SplitOctet::of(source(side, octet)); });
  Choice chosen[2] = {choose_base(split[kKeys], octets), choose_base(split[kValues], octets)};
  bool spilled = chosen[kKeys].outliers + chosen[kValues].outliers > kPatches;
  u64 payload = spilled ? __atomic_fetch_add(pool.spill_used, 2 * octets, __ATOMIC_RELAXED) : 0;
  if (spilled && !pool.keeps(payload)) {
    each([&](int side, int octet) { split[side][octet] = lost_octet(); });
    chosen[kKeys] = chosen[kValues] = {kHighestBase, 0};
    spilled = false, payload = 0;
  }
  each([&](int side, int octet) {
    const u32 base = chosen[side].base, corrections = chosen[side].outliers ? split[side][octet].corrections(base) : 0;
    row.store(side, octet, split[side][octet], base);
    if (spilled) {
      pool.keep_correction(place, sheet, payload, side * octets + octet, corrections);
    } else {
      payload = add_patches(payload, corrections, side, octet);
    }
  });
  row.header() = TokenHeader::of(chosen[kKeys].base, chosen[kValues].base, spilled, payload);
}

void store_token(const Pool& pool, const Place& place, int sheet, const Tokens& tokens, int sequence, int token) {
  store_row(pool, place, sheet, [&](int side, int octet) {
    Octet values;
    memcpy(&values, tokens.octet(pool.shape(), sequence, token, sheet, side, octet), sizeof values);
    return values;
  });
}

void append_sheet(const Pool& pool, const Batch& batch, const Tokens& tokens, int count, int sequence, int sheet) {
  const int length = batch.length(sequence), start = length - count;
  const bool finishes_tail = start / kPageTokens < length / kPageTokens;
  for (int position = start - start % kPageTokens; finishes_tail && position < start; position++) {
    const Row tail(pool, {batch.tail(pool, sequence), -1, position % kPageTokens, false}, sheet);
    store_row(pool, batch.place(pool, sequence, position), sheet,
              [&](int side, int octet) { return tail.plain(side, octet); });
  }
  for (int position = start; position < length; position++) {
    store_token(pool, batch.place(pool, sequence, position), sheet, tokens, sequence, position - start);
  }
}

// With its sizes as constants, the compiler unrolls `read_octet` and tests a token's header once.
template <int kSize>
void read_sized(Pool pool, Place place, int head, u16* __restrict key, u16* __restrict value) {
  constexpr Shape kShape{kSize, true};
  constexpr int kOctets = kShape.octets();
  pool.head_size = kSize;
  for (int sheet = 0; sheet < kShape.sheets(); sheet++) {
#pragma GCC unroll 32
    for (int i = 0; i < 2 * kOctets; i++) {
      const int side = i / kOctets, octet = i % kOctets;
      const Octet values = read_octet(pool, place, head * kShape.sheets() + sheet, side, octet);
      memcpy((side == kKeys ? key : value) + sheet * kWidestSheet + octet * kOctet, &values, sizeof values);
    }
  }
}

double values_in(const Pool& pool, i64 tokens) { return 2. * tokens * pool.heads * pool.head_size; }

}  // namespace

void write(const Pool& pool, const i64* slots, int count, const Tokens& tokens, int threads) {
  parallel_for(pool.sheets(), kPackingWork * values_in(pool, count), threads, [&](i64 begin, i64 end) {
    for (int token = 0; token < count; token++) {
      const Place place = pool.slot(slots[token]);
      for (int sheet = begin; place.page && sheet < end; sheet++) store_token(pool, place, sheet, tokens, 0, token);
    }
  });
}

void append(const Pool& pool, const Batch& batch, const Tokens& tokens, int count, int threads) {
  const int sheets = pool.sheets();
  const double work = kPackingWork * values_in(pool, i64(batch.sequences) * count);
  parallel_for(i64(batch.sequences) * sheets, work, threads, [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; i++) append_sheet(pool, batch, tokens, count, i / sheets, i % sheets);
  });
}

void read_head(const Pool& pool, Place place, int head, u16* key, u16* value) {
  const auto sized = pool.head_size == 64 ? read_sized<64> : pool.head_size == 128 ? read_sized<128> : read_sized<256>;
  sized(pool, place, head, key, value);
}

void gather(const Pool& pool, const i64* slots, int count, u16* keys, u16* values, int threads) {
  parallel_for(i64(count) * pool.heads, kReadingWork * values_in(pool, count), threads, [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; i++) {
      const i64 at = i * pool.head_size;
      read_head(pool, pool.slot(slots[i / pool.heads]), i % pool.heads, keys + at, values + at);
    }
  });
}

void read(const Pool& pool, const Batch& batch, int first, int count, u16* keys, u16* values, int threads) {
  const i64 tokens = i64(batch.sequences) * count;
  parallel_for(tokens * pool.heads, kReadingWork * values_in(pool, tokens), threads, [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; i++) {
      const Place place = batch.place(pool, i / count / pool.heads, first + i % count);
      read_head(pool, place, i / count % pool.heads, keys + i * pool.head_size, values + i * pool.head_size);
    }
  });
}

}  // namespace bitfold::cpu
