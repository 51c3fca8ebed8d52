// The cost model's constants, in microseconds. They are fitted to timings of every block shape on an H100 and an H200,
// so as to pick the fastest; docs/kernels.md has the method. Other GPUs borrow them, with their own bandwidth and size.
#pragma once

#include "bitfold.h"

namespace bitfold::plan::measured {

// One unit, when memory is no limit: a fixed part, and a part for each warp on the busiest scheduler.
struct UnitTime {
  double fixed, each_warp;
};

struct Kernel {
  int route, block_tokens;
  UnitTime compact, fast;
};

// clang-format off
constexpr Kernel kKernels[] = {
    {BITFOLD_ROUTE_MMA, 8, {1.08, 0.367}, {0.70, 0.258}},
    {BITFOLD_ROUTE_MMA, 16, {0.78, 0.507}, {0.60, 0.261}},
    {BITFOLD_ROUTE_MMA, 32, {0.77, 0.651}, {0.24, 0.601}},
    {BITFOLD_ROUTE_MMA, 64, {0.88, 0.847}, {0.57, 0.581}},
    {BITFOLD_ROUTE_WGMMA, 8, {1.65, 0.123}, {0.76, 0.064}},
    {BITFOLD_ROUTE_WGMMA, 16, {1.63, 0.128}, {0.82, 0.063}},
    {BITFOLD_ROUTE_WGMMA, 32, {1.18, 0.208}, {0.80, 0.145}},
    {BITFOLD_ROUTE_WGMMA, 64, {1.11, 0.384}, {0.24, 0.412}},
    {BITFOLD_ROUTE_WGMMA, 96, {1.00, 0.553}, {0.75, 0.351}},
    {BITFOLD_ROUTE_WGMMA, 128, {1.03, 0.605}, {0.29, 0.515}},
    {BITFOLD_ROUTE_WGMMA, 160, {1.26, 0.590}, {0.30, 0.577}},
    {BITFOLD_ROUTE_WGMMA, 192, {1.51, 0.593}, {0.42, 0.629}},
    {BITFOLD_ROUTE_WGMMA, 256, {1.46, 0.624}, {0.64, 0.602}},
};
// clang-format on

// Added to a unit.
constexpr double kEachTeam = 0.00118;
constexpr double kPortableXRow = 0.00526;
constexpr double kFewStages = 0.498;  // a share of it, over the stages squared

constexpr double kOverPeakBandwidth = 0.936;
constexpr double kScatteredReads = 0.116;     // added to that, over the teams: their tiles lie end to end
constexpr double kBlockKilobyte = 0.00338;    // through one multiprocessor's port
constexpr double kSharedKilobyte = 2.68e-05;  // the same, for each block that competes for L2

// What does not overlap.
constexpr double kStart = 0.126;
constexpr double kFewWarps = 2.29;  // over the warps on a scheduler
constexpr double kCompactStart = 0.425;
constexpr double kExposedUnits = 1.34;
constexpr double kExposedTraffic = 0.694;

// Ending a job. An output is one strip's result for one token.
constexpr double kJob = 0.0126;
constexpr double kOutput = 0.000237;
constexpr double kTeamOutput = 3.64e-05;
constexpr double kCluster = 0.981;
constexpr double kWideCluster = 0.838;
constexpr double kClusterOutput = 0.000618;
constexpr double kSecondKernel = 1.35;
constexpr double kWorkspacePart = 0.145;
constexpr double kWorkspaceOutput = 2.32e-05;

}  // namespace bitfold::plan::measured
