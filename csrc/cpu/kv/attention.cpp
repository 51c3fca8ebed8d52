// Attention over pages on the host, written plainly: the GPU's kernels are tested against it.
#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/floats.h"
#include "cpu/kv/kv.h"
#include "cpu/threads.h"

namespace bitfold::cpu {

using namespace kv;

namespace {

// A softmax-weighted sum that takes one token at a time.
struct RunningSum {
  float peak = -1e30f, total = 0, sums[kLargestHead] = {};

  void add(float score, const u16* value, int size) {
    const float raised = std::max(peak, score), keep = std::exp(peak - raised), weight = std::exp(score - raised);
    for (int c = 0; c < size; c++) sums[c] = sums[c] * keep + weight * widen(value[c]);
    total = total * keep + weight;
    peak = raised;
  }
};

// One query's heads that share a KV head. Its own token is the last before `end`.
void attend_group(const Pool& pool, const Batch& batch, const bitfold_attention& attention, int sequence, int head,
                  int query, int end, u16* out) {
  const int size = pool.head_size, group = attention.heads / pool.heads;
  const u16* queries = attention.queries + query * attention.query_stride + i64(head) * group * size;
  std::vector<RunningSum> running(group);
  u16 key[kLargestHead], value[kLargestHead] = {};
  for (int g = 0; batch.sinks && g < group; g++) running[g].add(widen(batch.sinks[head * group + g]), value, size);
  for (int token = first_seen(attention, end); token < end; token++) {
    const Place place = batch.place(pool, sequence, token);
    if (!place.page || !unmasked(attention, sequence, token)) continue;
    read_head(pool, place, head, key, value);
    for (int g = 0; g < group; g++) {
      float score = 0;
      for (int c = 0; c < size; c++) score += widen(queries[g * size + c]) * widen(key[c]);
      score *= attention.scale;
      running[g].add(batch.soft_cap ? batch.soft_cap * std::tanh(score / batch.soft_cap) : score, value, size);
    }
  }
  out += (i64(query) * attention.heads + head * group) * size;
  for (const RunningSum& one : running) {
    for (int c = 0; c < size; c++) *out++ = one.total == 0 ? 0 : narrow(one.sums[c] / one.total);
  }
}

}  // namespace

void attend(const Pool& pool, const Batch& batch, const bitfold_attention& attention, u16* out, int threads) {
  parallel_for(i64(batch.sequences) * pool.heads, threads, [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; i++) {
      const int sequence = i / pool.heads, queries = batch.queries(sequence);
      for (int q = 0; q < queries; q++) {
        attend_group(pool, batch, attention, sequence, i % pool.heads, batch.first_query(sequence) + q,
                     batch.length(sequence) - (queries - 1 - q), out);
      }
    }
  });
}

}  // namespace bitfold::cpu
