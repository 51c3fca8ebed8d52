// The KV cache on a GPU. Arguments are already checked, and there is work to do.
#pragma once

#include "format/pool.h"

namespace bitfold::cuda {

void write(const kv::Pool& pool, const i64* slots, int count, const kv::Tokens& tokens, void* stream);
void gather(const kv::Pool& pool, const i64* slots, int count, u16* keys, u16* values, void* stream);

void append(const kv::Pool& pool, const kv::Batch& batch, const kv::Tokens& tokens, int count, void* stream);
void read(const kv::Pool& pool, const kv::Batch& batch, int first, int count, u16* keys, u16* values, void* stream);
u64 spill_used(const kv::Pool& pool, void* stream);

u64 attend_workspace(const kv::Pool& pool, const kv::Batch& batch, const bitfold_attention& attention);
void attend(const kv::Pool& pool, const kv::Batch& batch, const bitfold_attention& attention, u16* out,
            const bitfold_context& context);

}  // namespace bitfold::cuda
