// The KV cache on the host. Arguments are already checked, and there is work to do.
#pragma once

#include "format/pool.h"

namespace bitfold::cpu {

void write(const kv::Pool& pool, const i64* slots, int count, const kv::Tokens& tokens, int threads);
void gather(const kv::Pool& pool, const i64* slots, int count, u16* keys, u16* values, int threads);

void append(const kv::Pool& pool, const kv::Batch& batch, const kv::Tokens& tokens, int count, int threads);
void read(const kv::Pool& pool, const kv::Batch& batch, int first, int count, u16* keys, u16* values, int threads);
// One head of the token at `place`, or zeros if there is none.
void read_head(const kv::Pool& pool, kv::Place place, int head, u16* key, u16* value);

void attend(const kv::Pool& pool, const kv::Batch& batch, const bitfold_attention& attention, u16* out, int threads);

}  // namespace bitfold::cpu
