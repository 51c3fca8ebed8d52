// The entry points of bitfold_decoding.h for the operations between products.
#include "cpu/layer_ops.h"

#include "api/checks.h"
#include "cuda/layer_ops/layer_ops.h"

using namespace bitfold;
using namespace bitfold::api;

namespace {

constexpr int kWidestNorm = 32768;

// False if there is nothing to do.
bool check_grid(i64 rows, i64 cols, int device) {
  check_device(device);
  check_count("rows", rows);
  check_count("cols", cols);
  require(cols % 8 == 0, "cols must be a multiple of 8");
  return rows && cols;
}

}  // namespace

bitfold_status bitfold_add_norm(const uint16_t* x, uint16_t* residual, const uint16_t* weight, float epsilon,
                                int64_t rows, int64_t cols, uint16_t* out, int32_t device,
                                const bitfold_context* context) {
  return bitfold_sum_norm(x, residual, weight, epsilon, rows, cols, residual, out, device, context);
}

bitfold_status bitfold_sum_norm(const uint16_t* x, const uint16_t* residual, const uint16_t* weight, float epsilon,
                                int64_t rows, int64_t cols, uint16_t* sum, uint16_t* out, int32_t device,
                                const bitfold_context* context) {
  return guarded([&] {
    [[maybe_unused]] const bitfold_context how = check_context(context);
    if (!check_grid(rows, cols, device)) return;
    require(cols <= kWidestNorm, "a norm has at most 32768 columns", BITFOLD_TOO_LARGE);
    if (x) check_pointer("x", x, 16);
    check_pointer("residual", residual, 16);
    if (x) check_pointer("sum", sum, 16);
    check_pointer("weight", weight, 16);
    check_pointer("out", out, 16);
    if (device == BITFOLD_HOST) {
      cpu::add_norm(x, residual, weight, epsilon, rows, cols, sum, out);
    } else {
      BITFOLD_ON_GPU(cuda::add_norm(x, residual, weight, epsilon, rows, cols, sum, out, device, how.stream));
    }
  });
}

bitfold_status bitfold_rotate(uint16_t* x, int64_t x_stride, int64_t rows, const bitfold_rotation* rotation,
                              int32_t device, const bitfold_context* context) {
  return guarded([&] {
    [[maybe_unused]] const bitfold_context how = check_context(context);
    check_pointer("rotation", rotation);
    const bitfold_rotation& r = *rotation;
    check_heads(r.query_heads, r.head_size);
    check_heads(r.key_heads, r.head_size);
    const i64 cols = i64(r.query_heads + r.key_heads) * r.head_size;
    if (!check_grid(rows, cols, device)) return;
    check_rows("x", x, rows, cols, x_stride);
    check_pointer("rotation->cos", r.cos, 2);
    check_pointer("rotation->sin", r.sin, 2);
    if (r.query_norm || r.key_norm) {
      check_pointer("rotation->query_norm", r.query_norm, 2);
      check_pointer("rotation->key_norm", r.key_norm, 2);
    }
    if (device == BITFOLD_HOST) {
      cpu::rotate(x, x_stride, rows, r);
    } else {
      BITFOLD_ON_GPU(cuda::rotate(x, x_stride, rows, r, device, how.stream));
    }
  });
}

bitfold_status bitfold_rotate_at(const uint16_t* queries, int64_t query_stride, const uint16_t* keys,
                                 int64_t key_stride, int64_t rows, const bitfold_rotary* rotary,
                                 uint16_t* turned_queries, uint16_t* turned_keys, int32_t device,
                                 const bitfold_context* context) {
  return guarded([&] {
    [[maybe_unused]] const bitfold_context how = check_context(context);
    check_pointer("rotary", rotary);
    const bitfold_rotary& r = *rotary;
    const Heads both[] = {{queries, query_stride, turned_queries, r.query_norm, r.query_heads},
                          {keys, key_stride, turned_keys, r.key_norm, r.key_heads}};
    for (const Heads& heads : both) check_heads(heads.count, r.head_size);
    if (!check_grid(rows, r.head_size, device)) return;
    require(r.table_rows > 0, "rotary->table must have a row");
    check_pointer("rotary->positions", r.positions, 8);
    check_pointer("rotary->table", r.table, 16);
    for (const Heads& heads : both) {
      check_pointer("queries and keys", heads.from, 16);
      check_pointer("turned_queries and turned_keys", heads.to, 16);
      if (r.query_norm || r.key_norm) check_pointer("rotary->query_norm and key_norm", heads.norm, 16);
      require(heads.stride >= 0 && heads.stride % 8 == 0, "strides must be multiples of 8, and not negative");
    }
    if (device == BITFOLD_HOST) {
      cpu::rotate_at(both[0], both[1], rows, r);
    } else {
      BITFOLD_ON_GPU(cuda::rotate_at(both[0], both[1], rows, r, device, how.stream));
    }
  });
}

bitfold_status bitfold_silu_gate(const uint16_t* x, int64_t rows, int64_t cols, uint16_t* out, int32_t device,
                                 const bitfold_context* context) {
  return guarded([&] {
    [[maybe_unused]] const bitfold_context how = check_context(context);
    if (!check_grid(rows, cols, device)) return;
    check_pointer("x", x, 16);
    check_pointer("out", out, 16);
    check_apart("x and out", {x, rows, 2 * cols, 2 * cols}, {out, rows, cols, cols});
    if (device == BITFOLD_HOST) {
      cpu::silu_gate(x, rows, cols, out);
    } else {
      BITFOLD_ON_GPU(cuda::silu_gate(x, rows, cols, out, device, how.stream));
    }
  });
}
