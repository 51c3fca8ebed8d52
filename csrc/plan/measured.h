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
    {BITFOLD_ROUTE_MMA, 8, {1.28, 0.291}, {0.79, 0.309}},
    {BITFOLD_ROUTE_MMA, 16, {0.70, 0.509}, {0.55, 0.242}},
    {BITFOLD_ROUTE_MMA, 32, {0.79, 0.698}, {0.24, 0.449}},
    {BITFOLD_ROUTE_MMA, 64, {0.74, 0.953}, {0.47, 0.611}},
    {BITFOLD_ROUTE_WGMMA, 8, {1.66, 0.235}, {1.26, 0.028}},
    {BITFOLD_ROUTE_WGMMA, 16, {1.57, 0.284}, {1.21, 0.045}},
    {BITFOLD_ROUTE_WGMMA, 32, {1.30, 0.363}, {1.03, 0.185}},
    {BITFOLD_ROUTE_WGMMA, 64, {1.16, 0.512}, {0.59, 0.337}},
    {BITFOLD_ROUTE_WGMMA, 96, {1.03, 0.645}, {0.66, 0.342}},
    {BITFOLD_ROUTE_WGMMA, 128, {1.46, 0.611}, {0.27, 0.506}},
    {BITFOLD_ROUTE_WGMMA, 160, {1.51, 0.642}, {0.34, 0.589}},
    {BITFOLD_ROUTE_WGMMA, 192, {1.39, 0.680}, {0.29, 0.645}},
    {BITFOLD_ROUTE_WGMMA, 256, {1.28, 1.008}, {0.35, 0.649}},
};
// clang-format on

// Added to a unit.
constexpr double kEachTeam = 0.00357;
constexpr double kPortableXRow = 0.00849;
constexpr double kFewStages = 0.201;  // a share of it, over the stages squared

constexpr double kOverPeakBandwidth = 1.03;
constexpr double kBlockKilobyte = 0.00651;    // through one multiprocessor's port
constexpr double kSharedKilobyte = 4.53e-05;  // the same, for each block that competes for L2

// What does not overlap.
constexpr double kStart = 0.653;
constexpr double kCompactStart = 0.608;
constexpr double kExposedUnits = 0.904;
constexpr double kExposedTraffic = 0.318;

// Ending a job. An output is one strip's result for one token.
constexpr double kJob = 0.00727;
constexpr double kOutput = 0.00024;
constexpr double kTeamOutput = 2.36e-05;
constexpr double kCluster = 1.63;
constexpr double kWideCluster = 1.6;
constexpr double kClusterOutput = 0.000162;
constexpr double kSecondKernel = 1.67;
constexpr double kWorkspacePart = 0.238;
constexpr double kWorkspaceOutput = 1.77e-05;

// Unpacking and the caller's BLAS.
constexpr double kUnpackOverPeak = 1.5;
constexpr double kBlasOverPeak = 1.15;
constexpr double kBlasProduct = 3.4e-7;  // of a weight and a token, on one multiprocessor
constexpr double kUnpackStart = 8;

}  // namespace bitfold::plan::measured
