// The entry points of bitfold_decoding.h for the KV cache.
#include "cpu/kv/kv.h"

#include <cmath>

#include "api/checks.h"
#include "cuda/kv/kv.h"

using namespace bitfold;
using namespace bitfold::api;

namespace {

constexpr int kMostSequences = 65535;
constexpr int kMostTokens = 1 << 30;

u64 page_bytes(int heads, int head_size, int layout) {
  check_heads(heads, head_size);
  require(layout == BITFOLD_LAYOUT_FAST || layout == BITFOLD_LAYOUT_PLAIN,
          "pages are BITFOLD_LAYOUT_FAST or BITFOLD_LAYOUT_PLAIN");
  return u64(heads) * kv::Shape{head_size, layout == BITFOLD_LAYOUT_FAST}.head_bytes();
}

// The most that one token can take: a word for each octet of its key and value.
u64 worst_spill(int heads, int head_size) { return 2 * u64(heads) * head_size / kv::kOctet; }

// Everything but the buffers.
kv::Pool check_sizes(const bitfold_kv_pool* pool) {
  check_pointer("pool", pool);
  check_device(pool->device);
  const i64 page = page_bytes(pool->heads, pool->head_size, pool->layout);
  require(pool->page_stride >= page && pool->page_stride % 16 == 0,
          "page_stride must be a multiple of 16, and at least a page");
  check_count("page_count", pool->page_count);
  check_count("spill_words", pool->spill_words);
  return {*pool};
}

kv::Batch check_sizes(const bitfold_kv_batch* batch) {
  check_pointer("batch", batch);
  check_count("sequences", batch->sequences);
  check_count("table_width", batch->table_width);
  check_count("table_stride", batch->table_stride);
  check_count("most_queries", batch->most_queries);
  require(batch->sequences <= kMostSequences && batch->table_width < kMostTokens / kv::kPageTokens,
          "a batch holds at most 65535 sequences of fewer than 2^30 tokens", BITFOLD_TOO_LARGE);
  require(std::isfinite(batch->soft_cap) && batch->soft_cap >= 0, "soft_cap must be finite and not negative");
  return {*batch, nullptr};
}

const kv::Pool& check_buffers(const kv::Pool& pool) {
  if (pool.page_count) check_pointer("pages", pool.pages, 16);
  if (!pool.packed()) return pool;
  check_pointer("spill_used", pool.spill_used, 8);
  if (pool.spill_words) check_pointer("spill", pool.spill, 4);
  if (!pool.backstop) return pool;
  check_pointer("backstop", pool.backstop, 4);
  require((pool.spill_words & (pool.spill_words - 1)) == 0, "with a backstop, spill_words must be 0 or a power of two");
  return pool;
}

void check_buffers(const kv::Batch& batch) {
  check_pointer("lengths", batch.lengths, 4);
  if (batch.table_width) check_pointer("table", batch.table, 4);
  if (batch.sinks) check_pointer("sinks", batch.sinks, 2);
}

// A bitfold_kv_cache is a pool and a batch with tails.
struct Cache {
  kv::Pool pool;
  kv::Batch batch;

  explicit Cache(const bitfold_kv_cache* c) {
    check_pointer("cache", c);
    const i64 stride = page_bytes(c->heads, c->head_size, c->layout);
    const bitfold_kv_pool pages{c->pages,       c->spill, c->spill_used, nullptr,   c->page_count, stride,
                                c->spill_words, c->heads, c->head_size,  c->layout, c->device};
    const bitfold_kv_batch sequences{c->table,     c->lengths,     nullptr, nullptr, c->table_width,
                                     c->sequences, c->table_width, 1,       0};
    pool = check_sizes(&pages);
    batch = check_sizes(&sequences);
    batch.tails = static_cast<u8*>(c->tails);
  }

  const Cache& with_buffers() const {
    check_buffers(pool);
    if (batch.sequences == 0) return *this;
    check_buffers(batch);
    check_pointer("tails", batch.tails, 16);
    return *this;
  }
};

kv::Tokens check_tokens(const bitfold_kv_states* keys, const bitfold_kv_states* values) {
  for (const bitfold_kv_states* states : {keys, values}) {
    const char* name = states == keys ? "keys" : "values";
    check_pointer(name, states);
    check_pointer(name, states->data, 2);
    require(states->sequence_stride >= 0 && states->head_stride >= 0 && states->token_stride >= 0,
            "keys and values must have no negative stride");
  }
  return {*keys, *values};
}

void check_host_places(const Cache& cache, int count) {
  for (int sequence = 0; sequence < cache.batch.sequences; sequence++) {
    const int length = cache.batch.lengths[sequence];
    require(length >= count, "cache->lengths must already count the tokens to append");
    require(length <= cache.batch.capacity(), "cache->table is too narrow for cache->lengths",
            BITFOLD_BUFFER_TOO_SMALL);
    for (int page = (length - count) / kv::kPageTokens; page < length / kv::kPageTokens; page++) {
      require(cache.pool.holds(cache.batch.entry(sequence, page)),
              "cache->table names a page beyond cache->page_count");
    }
  }
}

u64 attend_workspace(const kv::Pool& pool, const kv::Batch& batch, const bitfold_attention* attention) {
  check_pointer("attention", attention);
  check_heads(attention->heads, pool.head_size);
  require(attention->heads % pool.heads == 0, "attention->heads must be a multiple of cache->heads");
  check_count("attention->window", attention->window);
  require(attention->reserved == 0, "attention->reserved must be 0");
  u64 bytes = 0;
  if (pool.device != BITFOLD_HOST && batch.sequences)
    BITFOLD_ON_GPU(bytes = cuda::attend_workspace(pool, batch, *attention));
  return bytes;
}

void attend(const kv::Pool& pool, const kv::Batch& batch, const bitfold_attention* attention, u16* out,
            const bitfold_context* context) {
  const bitfold_context how = check_context(context);
  check_workspace(how, attend_workspace(pool, batch, attention));
  if (batch.sequences == 0) return;
  check_pointer("attention->queries", attention->queries, 4);
  require(attention->query_stride >= 0 && attention->query_stride % 2 == 0,
          "attention->query_stride must be even and not negative");
  check_count("attention->mask_stride", attention->mask_stride);
  require(std::isfinite(attention->scale), "attention->scale must be finite");
  check_pointer("out", out, 2);
  if (pool.device == BITFOLD_HOST) {
    cpu::attend(pool, batch, *attention, out, how.threads);
  } else {
    BITFOLD_ON_GPU(cuda::attend(pool, batch, *attention, out, how));
  }
}

}  // namespace

bitfold_status bitfold_kv_page_size(int32_t heads, int32_t head_size, int32_t layout, uint64_t* bytes,
                                    uint64_t* spill_words) {
  return guarded([&] {
    const u64 size = page_bytes(heads, head_size, layout);
    check_pointer("bytes", bytes);
    check_pointer("spill_words", spill_words);
    *bytes = size;
    *spill_words = layout == BITFOLD_LAYOUT_FAST ? kv::kPageTokens * worst_spill(heads, head_size) : 0;
  });
}

bitfold_status bitfold_kv_write(const bitfold_kv_pool* pool, const int64_t* slots, int64_t count,
                                const bitfold_kv_states* keys, const bitfold_kv_states* values,
                                const bitfold_context* context) {
  return guarded([&] {
    const kv::Pool p = check_buffers(check_sizes(pool));
    const bitfold_context how = check_context(context);
    check_count("count", count);
    if (count == 0) return;
    check_pointer("slots", slots, 8);
    const kv::Tokens tokens = check_tokens(keys, values);
    // Two tokens of one call would race for a place in the ring.
    require(!p.backstop || !p.spill_words || u64(p.spill_words) >= count * worst_spill(p.heads, p.head_size),
            "the spill is too small for the worst that these tokens could need", BITFOLD_BUFFER_TOO_SMALL);
    if (p.device == BITFOLD_HOST) {
      cpu::write(p, slots, int(count), tokens, how.threads);
    } else {
      BITFOLD_ON_GPU(cuda::write(p, slots, int(count), tokens, how.stream));
    }
  });
}

bitfold_status bitfold_kv_gather(const bitfold_kv_pool* pool, const int64_t* slots, int64_t count, uint16_t* keys,
                                 uint16_t* values, const bitfold_context* context) {
  return guarded([&] {
    const kv::Pool p = check_buffers(check_sizes(pool));
    const bitfold_context how = check_context(context);
    check_count("count", count);
    if (count == 0) return;
    check_pointer("slots", slots, 8);
    check_pointer("keys", keys, 4);
    check_pointer("values", values, 4);
    if (p.device == BITFOLD_HOST) {
      cpu::gather(p, slots, int(count), keys, values, how.threads);
    } else {
      BITFOLD_ON_GPU(cuda::gather(p, slots, int(count), keys, values, how.stream));
    }
  });
}

bitfold_status bitfold_kv_attend_batch_workspace(const bitfold_kv_pool* pool, const bitfold_kv_batch* batch,
                                                 const bitfold_attention* attention, uint64_t* bytes) {
  return guarded([&] {
    check_pointer("bytes", bytes);
    *bytes = attend_workspace(check_sizes(pool), check_sizes(batch), attention);
  });
}

bitfold_status bitfold_kv_attend_batch(const bitfold_kv_pool* pool, const bitfold_kv_batch* batch,
                                       const bitfold_attention* attention, uint16_t* out,
                                       const bitfold_context* context) {
  return guarded([&] {
    const kv::Pool p = check_buffers(check_sizes(pool));
    const kv::Batch b = check_sizes(batch);
    if (b.sequences) {
      check_buffers(b);
      check_pointer("query_starts", b.query_starts, 4);
    }
    attend(p, b, attention, out, context);
  });
}

bitfold_status bitfold_kv_append(const bitfold_kv_cache* cache, const bitfold_kv_states* keys,
                                 const bitfold_kv_states* values, int64_t count, const bitfold_context* context) {
  return guarded([&] {
    const Cache c = Cache(cache).with_buffers();
    const bitfold_context how = check_context(context);
    check_count("count", count);
    if (count == 0 || c.batch.sequences == 0) return;
    require(count <= c.batch.capacity(), "cache->table is too narrow for count", BITFOLD_BUFFER_TOO_SMALL);
    const kv::Tokens tokens = check_tokens(keys, values);
    if (c.pool.device == BITFOLD_HOST) {
      check_host_places(c, int(count));
      cpu::append(c.pool, c.batch, tokens, int(count), how.threads);
    } else {
      BITFOLD_ON_GPU(cuda::append(c.pool, c.batch, tokens, int(count), how.stream));
    }
  });
}

bitfold_status bitfold_kv_check(const bitfold_kv_cache* cache, const bitfold_context* context) {
  return guarded([&] {
    const kv::Pool pool = Cache(cache).with_buffers().pool;
    [[maybe_unused]] const bitfold_context how = check_context(context);
    if (!pool.packed()) return;
    u64 used = 0;
    if (pool.device == BITFOLD_HOST) {
      used = *pool.spill_used;
    } else {
      BITFOLD_ON_GPU(used = cuda::spill_used(pool, how.stream));
    }
    if (used <= u64(pool.spill_words)) return;
    throw Error(BITFOLD_BUFFER_TOO_SMALL, "the KV cache's outliers need " + std::to_string(used) +
                                              " words of spill and it has " + std::to_string(pool.spill_words) +
                                              ": give it more, and append those tokens again");
  });
}

bitfold_status bitfold_kv_read(const bitfold_kv_cache* cache, int64_t first, int64_t count, uint16_t* keys,
                               uint16_t* values, const bitfold_context* context) {
  return guarded([&] {
    const Cache c = Cache(cache).with_buffers();
    const bitfold_context how = check_context(context);
    check_count("first", first);
    check_count("count", count);
    require(first + count <= kMostTokens, "a sequence has fewer than 2^30 tokens", BITFOLD_TOO_LARGE);
    if (count == 0 || c.batch.sequences == 0) return;
    check_pointer("keys", keys, 4);
    check_pointer("values", values, 4);
    if (c.pool.device == BITFOLD_HOST) {
      cpu::read(c.pool, c.batch, int(first), int(count), keys, values, how.threads);
    } else {
      BITFOLD_ON_GPU(cuda::read(c.pool, c.batch, int(first), int(count), keys, values, how.stream));
    }
  });
}

bitfold_status bitfold_kv_attend_workspace(const bitfold_kv_cache* cache, const bitfold_attention* attention,
                                           uint64_t* bytes) {
  return guarded([&] {
    check_pointer("bytes", bytes);
    const Cache c(cache);
    *bytes = attend_workspace(c.pool, c.batch, attention);
  });
}

bitfold_status bitfold_kv_attend(const bitfold_kv_cache* cache, const bitfold_attention* attention, uint16_t* out,
                                 const bitfold_context* context) {
  return guarded([&] {
    const Cache c = Cache(cache).with_buffers();
    attend(c.pool, c.batch, attention, out, context);
  });
}
