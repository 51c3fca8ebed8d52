#include "plan/cost.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "plan/measured.h"
#include "plan/shared_layout.h"

namespace bitfold::plan {
namespace {

using namespace measured;

// The 8-norm: a pipeline's stages overlap imperfectly, so the faster ones still add some time.
double soft_maximum(double a, double b, double c) {
  const auto eighth = [](double x) { return x * x * x * x * x * x * x * x; };
  return std::sqrt(std::sqrt(std::sqrt(eighth(a) + eighth(b) + eighth(c))));
}

double unit_time(const Problem& problem, int route, int block_tokens, int stages, const Schedule& s, double tokens) {
  const Kernel& kernel = *std::find_if(std::begin(kKernels), std::end(kKernels), [&](const Kernel& k) {
    return k.route == route && k.block_tokens == block_tokens;
  });
  const UnitTime& unit = is_compact(problem) ? kernel.compact : kernel.fast;
  const double loading = s.teams * (kEachTeam + (route == BITFOLD_ROUTE_MMA ? kMmaXRow * tokens : 0));
  return (unit.fixed + unit.each_warp * ceil_div(s.row_warps * s.teams, 4u) + loading) *
         (1 + kFewStages / (stages * stages));
}

double ending_time(const Schedule& s, double tokens, bool staged) {
  const double outputs = s.row_warps * tokens, parts = std::max(1.0, double(s.job_units) / s.span);
  const u32 shares = ceil_div(s.span, s.job_units) + (s.span > s.job_units && s.splits());
  double time = shares * (kJob + outputs * ((staged ? kStagedOutput : kOutput) + kTeamOutput * (s.teams - 1)));
  if (s.cluster > 1) time += kCluster + kWideCluster * (s.cluster > 2) + kClusterOutput * outputs * s.teams;
  if (s.needs_workspace())
    time += kSecondKernel + kWorkspacePart * parts + kWorkspaceOutput * outputs * s.thread_blocks();
  return time;
}

}  // namespace

double fused_cost(const Problem& problem, int route, int block_tokens, int stages, const Schedule& s) {
  const i64 token_blocks = ceil_div<i64>(problem.tokens, block_tokens);
  const double tokens = double(ceil_div(problem.tokens, token_blocks));
  const double unit = unit_time(problem, route, block_tokens, stages, s, tokens);
  const double memory = (kOverPeakBandwidth + kScatteredReads / s.teams) *
                        at_peak_bandwidth(problem, problem.weights * weight_bytes(problem));
  const double column_bytes =
      s.row_warps * kStripRows * weight_bytes(problem) + 2 * tokens * (s.multicast ? kMulticastShare : 1);
  const double kilobytes = double(s.span) * s.teams * kTileCols * column_bytes / 1e3;
  const double traffic = kilobytes * (kBlockKilobyte + kSharedKilobyte * s.thread_blocks());
  // Stream-K's blocks reach the same weights at different times, so later blocks of tokens may miss L2. It has been
  // timed only with wgmma.
  const bool misses = route == BITFOLD_ROUTE_WGMMA && s.needs_workspace();
  const double rereads = misses ? std::max<i64>(0, token_blocks - 2) : 0;
  return kStart + kRereads * rereads * memory + kFewWarps / ceil_div(s.row_warps * s.teams, 4u) +
         kCompactStart * is_compact(problem) + kExposedUnits * unit + kExposedTraffic * traffic +
         soft_maximum(memory, s.span * unit, traffic) + kMulticastStart * s.multicast +
         ending_time(s, tokens, route == BITFOLD_ROUTE_WGMMA && block_tokens > kNarrowTokens && !s.splits());
}

double small_kernel_cost(const Problem& problem) {
  constexpr double kLaunch = 2;
  return kLaunch + at_peak_bandwidth(problem, 2.0 * problem.tokens * problem.matrix.rows);
}

bool is_bulky(const bitfold_matrix& matrix) {
  const Geometry geometry(matrix);
  const double weights = double(geometry.strips) * geometry.steps * kStripRows * kStepCols;
  const double spread = matrix.layout == BITFOLD_LAYOUT_COMPACT ? 0.75 : 0.16;  // among trained weights
  return 8.0 * matrix.bytes > geometry.planes * 8.0 + weights * (typical_bits(matrix.layout) + spread);
}

}  // namespace bitfold::plan
