#include "plan/plan.h"

#include "plan/search.h"

namespace bitfold::plan {
namespace {

constexpr i64 kAlwaysFusedTokens = 64, kMostPrefetchedTokens = 256;
constexpr i64 kFewPlainRows = 512, kLongPlainCols = 16384;
constexpr i64 kScratchBytes = i64(256) << 20;

// Slices of equal size, in whole blocks of rows that a BLAS likes.
Plan sliced(const bitfold_matrix& matrix) {
  const i64 fitting = std::max<i64>(1, kScratchBytes / std::max<i64>(2 * matrix.cols, 1));
  const i64 unit = fitting >= 256 ? 256 : 1, slices = ceil_div(matrix.rows, fitting / unit * unit);
  Plan plan{};
  plan.route = BITFOLD_ROUTE_UNPACK;
  plan.slice_rows = std::min(matrix.rows, round_up(ceil_div(matrix.rows, slices), unit));
  return plan;
}

// Without splits an unaligned x needs no workspace, so what was sized for an aligned one is always enough.
enum class Jobs { kMaySplit, kWhole, kGated, kAllSplit };

template <class Tokens>
void explore(Search& search, int route, Tokens sizes, Jobs kind) {
  const Geometry geometry(search.problem().matrix);
  const i64 tokens = search.problem().tokens;
  const u32 forced_blocks = search.options().blocks;
  require(u64(geometry.strips) * geometry.tiles * ceil_div<i64>(tokens, 8) < u64(1) << 34,
          "too many tokens for one product of this size; split them", BITFOLD_TOO_LARGE);
  search.explore(route, sizes, [&](Shape shape, auto&& consider) {
    const auto offer = [&](const Schedule& schedule) {
      if (kind != Jobs::kAllSplit || schedule.span < schedule.job_units) consider(schedule, kind != Jobs::kAllSplit);
    };
    const u64 token_blocks = ceil_div<i64>(tokens, shape.block_tokens);
    if (token_blocks * ceil_div(geometry.strips, shape.row_warps) * ceil_div(geometry.tiles, shape.teams) >= 1u << 31) {
      return;
    }
    const auto over = [&](u32 blocks, bool whole_jobs) {
      Schedule schedule(geometry.strips, geometry.tiles, u32(token_blocks), shape.row_warps, shape.teams, blocks,
                        whole_jobs, shape.multicast);
      if (token_blocks > 1 && shape.block_tokens > kNarrowTokens && !schedule.splits()) schedule.assign_round_robin();
      return schedule;
    };
    const Schedule whole = over(search.blocks(), true);
    if (kind == Jobs::kGated && shape.row_warps % 2) return;
    if (kind == Jobs::kAllSplit && shape.block_tokens < kFewestNormedTokens) return;
    if (kind == Jobs::kWhole || kind == Jobs::kGated || whole.thread_blocks() == forced_blocks) return offer(whole);
    if (forced_blocks) return offer(over(search.blocks(), false));
    offer(whole);
    // With many jobs and much x, stream-K's blocks would span all of x and the weights at once, and L2 holds neither.
    const u32 jobs = whole.jobs << shape.multicast;
    if (token_blocks <= 2 || jobs <= 2 * search.blocks()) offer(over(search.blocks(), false));
    for (u32 parts = 2; parts <= 8 && parts * jobs <= search.blocks(); parts++) offer(over(parts * jobs, false));
  });
}

Plan choose(const bitfold_matrix& matrix, i64 tokens, bool x_aligned, const bitfold_options& options,
            const bitfold_device_info& device) {
  const bool has_blas = options.flags & BITFOLD_ALLOW_UNPACK && options.route == 0;
  const bool may_unpack = has_blas && tokens > kAlwaysFusedTokens;
  if (options.route == BITFOLD_ROUTE_UNPACK) return sliced(matrix);
  if (matrix.layout == BITFOLD_LAYOUT_PLAIN) {
    require(allows(options.route, BITFOLD_ROUTE_PLAIN), "a plain pack has no fused route");
    // The plain kernel gives a strip to one multiprocessor, however long it is.
    const bool few_long_strips = matrix.rows < kFewPlainRows && matrix.cols >= kLongPlainCols;
    if ((may_unpack && matrix.cols > 0) || (has_blas && few_long_strips)) return sliced(matrix);
    Plan plan{};
    plan.route = BITFOLD_ROUTE_PLAIN;
    plan.launches = 1;
    return plan;
  }

  const Problem problem{matrix, device, tokens, double(matrix.rows) * matrix.cols};
  const bool hopper = device.capability == 90 && x_aligned;
  if (may_unpack && unpacking_pays(problem, hopper ? BITFOLD_ROUTE_WGMMA : BITFOLD_ROUTE_MMA)) return sliced(matrix);

  Search search(problem, options, false);
  if (hopper) explore(search, BITFOLD_ROUTE_WGMMA, WgmmaTokens(), Jobs::kMaySplit);
  if (!search.found()) explore(search, BITFOLD_ROUTE_MMA, MmaTokens(), x_aligned ? Jobs::kMaySplit : Jobs::kWhole);
  return search.best();
}

Plan choose_with_epilogue(const bitfold_matrix& matrix, i64 tokens, int epilogue, const bitfold_options& options,
                          const bitfold_device_info& device) {
  const bool gated = epilogue == BITFOLD_EPILOGUE_GATE;
  const bool fits =
      gated ? matrix.rows % (2 * kStripRows) == 0 : matrix.rows % 8 == 0 && matrix.rows <= kMostNormedRows;
  if (device.capability != 90 || matrix.layout == BITFOLD_LAYOUT_PLAIN || !fits) return {};
  const Plan apart = product(matrix, tokens, true, options, device);
  if (apart.route != BITFOLD_ROUTE_WGMMA) return {};
  const Problem problem{matrix, device, tokens, double(matrix.rows) * matrix.cols};
  Search search(problem, options, false);
  explore(search, BITFOLD_ROUTE_WGMMA, WgmmaTokens(), gated ? Jobs::kGated : Jobs::kAllSplit);
  const bool pays = search.found() && (options.route || search.best().cost < apart.cost + small_kernel_cost(problem));
  return pays ? search.best() : Plan{};
}

}  // namespace

Plan product(const bitfold_matrix& matrix, i64 tokens, bool x_aligned, const bitfold_options& options,
             const bitfold_device_info& device) {
  return remembered(std::tuple(tokens, x_aligned, facts_of(matrix)), options, device,
                    [&] { return choose(matrix, tokens, x_aligned, options, device); });
}

Plan with_epilogue(const bitfold_matrix& matrix, i64 tokens, int epilogue, const bitfold_options& options,
                   const bitfold_device_info& device) {
  return remembered(std::tuple(tokens, epilogue, facts_of(matrix)), options, device,
                    [&] { return choose_with_epilogue(matrix, tokens, epilogue, options, device); });
}

Next next(const bitfold_matrix* matrix, i64 tokens, const bitfold_device_info& device) {
  if (!matrix || matrix->layout == BITFOLD_LAYOUT_PLAIN || tokens > kMostPrefetchedTokens) return {};
  return {matrix, product(*matrix, tokens, true, {}, device)};
}

bool favours_fast(const bitfold_device_info& device) {
  // Bytes a second for each multiprocessor, beyond which decoding `compact` takes longer than reading `fast`.
  constexpr u64 kDecodeBound = u64(30) * 1000 * 1000 * 1000;
  return device.bandwidth > kDecodeBound * device.multiprocessors;
}

int layout(bool fast_favoured, u64 weights, u64 free_bytes) {
  // The rest is for the cache and activations.
  const bool fits = weights * typical_bits(BITFOLD_LAYOUT_FAST) / 8 <= free_bytes * 0.85;
  return fast_favoured && fits ? BITFOLD_LAYOUT_FAST : BITFOLD_LAYOUT_COMPACT;
}

}  // namespace bitfold::plan
