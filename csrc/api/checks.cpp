#include "api/checks.h"

namespace bitfold::api {
namespace {

using std::to_string;

constexpr i64 kCountLimit = i64(1) << 31;

[[noreturn]] void refuse(const std::string& cause, bitfold_status status = BITFOLD_BAD_ARGUMENT) {
  throw Error(status, cause);
}

u64 address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

u64 extent(const Rows& rows) { return 2 * (u64(rows.count - 1) * u64(rows.stride) + u64(rows.width)); }

}  // namespace

void check_count(const char* name, i64 value) {
  if (value < 0) refuse(name + (" is negative: " + to_string(value)));
  if (value >= kCountLimit) refuse(name + (" must be below 2^31, not " + to_string(value)), BITFOLD_TOO_LARGE);
}

void check_pointer(const char* name, const void* pointer, u64 alignment) {
  if (!pointer) refuse(name + std::string(" is NULL"));
  if (address(pointer) % alignment) refuse(name + (" must start at a multiple of " + to_string(alignment) + " bytes"));
}

void check_heads(int heads, int head_size) {
  require(heads > 0 && heads <= 4096, "there must be 1 to 4096 heads");
  require(head_size == 64 || head_size == 128 || head_size == 256, "head_size must be 64, 128 or 256");
}

Rows check_rows(const char* name, const u16* data, i64 count, i64 width, i64 stride) {
  if (count <= 1 || width == 0) stride = round_up<i64>(width, 8);
  if (count == 0 || width == 0) return {data, count, width, stride};
  check_pointer(name, data, 2);
  if (stride < width) {
    refuse(name + (" has a stride of " + to_string(stride) + ", less than its " + to_string(width) + " columns"));
  }
  const Rows rows{data, count, width, stride};
  if (stride > (i64(1) << 60) / count || extent(rows) > UINTPTR_MAX - address(data)) {
    refuse(name + std::string(" would run past the end of memory"), BITFOLD_TOO_LARGE);
  }
  return rows;
}

void check_apart(const char* names, const Rows& a, const Rows& b) {
  if (!a.count || !a.width || !b.count || !b.width) return;
  const bool ordered = address(a.data) <= address(b.data);
  const Rows &low = ordered ? a : b, &high = ordered ? b : a;
  const u64 gap = address(high.data) - address(low.data);
  if (gap >= extent(low)) return;
  // Different columns of one wider array interleave without touching.
  const i64 column = i64(gap / 2 % u64(low.stride));
  if (low.stride == high.stride && column >= low.width && column + high.width <= low.stride) return;
  refuse(names + std::string(" overlap"));
}

const bitfold_matrix& check_description(const bitfold_matrix* matrix) {
  check_pointer("matrix", matrix);
  const bitfold_matrix& m = *matrix;
  check_count("matrix->rows", m.rows);
  check_count("matrix->cols", m.cols);
  if (m.layout == BITFOLD_LAYOUT_PLAIN) return m;
  const bool known = m.layout == BITFOLD_LAYOUT_COMPACT || m.layout == BITFOLD_LAYOUT_FAST;
  require(known && m.rows && m.cols && m.flags <= (kColumnShifts | kZeroSymbol) &&
              m.max_side <= max_coded_side_words(m.layout),
          "matrix describes no pack: fill it with bitfold_validate or bitfold_pack_write");
  const Geometry geometry(m);
  require(u64(geometry.strips) * geometry.steps * 512 < u64(1) << 34, "a packed matrix has fewer than 2^34 weights",
          BITFOLD_TOO_LARGE);
  return m;
}

const bitfold_matrix& check_matrix(const bitfold_matrix* matrix) {
  const bitfold_matrix& m = check_description(matrix);
  check_device(m.device);
  check_pointer("matrix->data", m.data, m.device == BITFOLD_HOST ? 4 : 16);
  const u64 least = m.layout == BITFOLD_LAYOUT_PLAIN ? plain_bytes(m.rows, m.cols) : Geometry(m).pack_bytes(0);
  require(m.bytes >= least, "matrix->bytes is too few for its shape: change only `data` and `device`");
  return m;
}

bitfold_context check_context(const bitfold_context* context) {
  if (!context) return {};
  check_count("context->threads", context->threads);
  require(context->reserved == 0, "context->reserved must be 0");
  return *context;
}

bitfold_options check_options(const bitfold_options* options) {
  if (!options) return {};
  const bitfold_options& o = *options;
  if (o.route < BITFOLD_ROUTE_AUTO || o.route > BITFOLD_ROUTE_UNPACK) refuse("there is no route " + to_string(o.route));
  constexpr u32 kFlags = BITFOLD_ALLOW_UNPACK | BITFOLD_NO_OVERLAP | BITFOLD_MULTICAST | BITFOLD_NO_MULTICAST;
  require(!(o.flags & ~kFlags), "options->flags has an unknown flag");
  check_count("options->block_tokens", o.block_tokens);
  check_count("options->block_rows", o.block_rows);
  check_count("options->teams", o.teams);
  check_count("options->blocks", o.blocks);
  return o;
}

void check_route(const bitfold_options& options, bool on_host) {
  if (options.route == BITFOLD_ROUTE_AUTO) return;
  require(!on_host || options.route == BITFOLD_ROUTE_CPU, "a matrix on the host takes only BITFOLD_ROUTE_CPU");
  require(on_host || options.route != BITFOLD_ROUTE_CPU, "a matrix on a GPU cannot take BITFOLD_ROUTE_CPU");
}

bitfold_options running_options(const bitfold_options* options, int device) {
  bitfold_options checked = check_options(options);
  require(checked.route != BITFOLD_ROUTE_UNPACK,
          "BITFOLD_ROUTE_UNPACK is the caller's to run, with bitfold_unpack and its own BLAS");
  check_route(checked, device == BITFOLD_HOST);
  checked.flags &= ~u32(BITFOLD_ALLOW_UNPACK);
  return checked;
}

void check_next(const bitfold_matrix* next, const bitfold_matrix& matrix) {
  if (next) require(check_matrix(next).device == matrix.device, "`next` must lie on the same device as `matrix`");
}

void check_workspace(const bitfold_context& context, u64 needed) {
  if (needed == 0) return;
  if (context.workspace_bytes < needed) {
    refuse("the workspace has " + to_string(context.workspace_bytes) + " bytes and needs " + to_string(needed),
           BITFOLD_BUFFER_TOO_SMALL);
  }
  check_pointer("context->workspace", context.workspace, 16);
}

}  // namespace bitfold::api
