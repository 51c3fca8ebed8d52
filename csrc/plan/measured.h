// The cost model's constants: times in microseconds, and factors. cost.cpp has the formulas.
//
// They are fitted to timings of every block shape, to lose the least time by the planner's choice rather than to
// predict times. The wgmma blocks of 64 tokens and more are fitted to an H100, that of 32 to an H200, and the rest to
// both. Some are estimates instead: from an H100's timings, the mma blocks of 128 and 256 tokens; from an H200's,
// kRereads and the wgmma blocks of 224 tokens and of `fast` at 256. Check a refit on whole layers and on experts too:
// constants that gain 0.4% on lone products can cost a layer 5%.
// Other GPUs borrow all of them, with their own bandwidth and multiprocessor count. To refit some or all:
//
//   python benchmarks/planner/measure.py > mine.jsonl
//   python benchmarks/planner/fit.py mine.jsonl --only 'WGMMA, 256'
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
    {BITFOLD_ROUTE_MMA, 8, {1.35, 0.202}, {0.749, 0.338}},
    {BITFOLD_ROUTE_MMA, 16, {0.578, 0.457}, {0.499, 0.333}},
    {BITFOLD_ROUTE_MMA, 32, {0.748, 0.619}, {0.225, 0.608}},
    {BITFOLD_ROUTE_MMA, 64, {0.683, 0.790}, {0.570, 0.710}},
    {BITFOLD_ROUTE_MMA, 128, {0.707, 1.01}, {0.541, 0.801}},
    {BITFOLD_ROUTE_MMA, 256, {1.00, 1.50}, {1.00, 1.20}},
    {BITFOLD_ROUTE_WGMMA, 8, {2.12, 0.0478}, {1.63, 0.0492}},
    {BITFOLD_ROUTE_WGMMA, 16, {1.99, 0.0479}, {1.57, 0.0450}},
    {BITFOLD_ROUTE_WGMMA, 32, {0.850, 0.450}, {0.250, 0.475}},
    {BITFOLD_ROUTE_WGMMA, 64, {1.08, 0.496}, {0.0911, 0.652}},
    {BITFOLD_ROUTE_WGMMA, 96, {0.957, 0.565}, {0.155, 0.634}},
    {BITFOLD_ROUTE_WGMMA, 128, {1.50, 0.457}, {0.155, 0.634}},
    {BITFOLD_ROUTE_WGMMA, 160, {0.732, 0.859}, {0.0931, 0.837}},
    {BITFOLD_ROUTE_WGMMA, 192, {1.49, 0.638}, {0.159, 0.859}},
    {BITFOLD_ROUTE_WGMMA, 224, {1.40, 0.570}, {0.630, 0.740}},
    {BITFOLD_ROUTE_WGMMA, 256, {1.47, 0.630}, {0.700, 0.830}},
};
// clang-format on

// Added to a unit.
constexpr double kEachTeam = 0.00150;  // for each team
constexpr double kMmaXRow = 0.00833;   // for each token that each team loads with cp.async
constexpr double kFewStages = 0.289;   // a short pipeline stalls: the time is scaled by 1 + this / stages^2

// Memory traffic.
constexpr double kOverPeakBandwidth = 0.838;  // scales the time to read the weights at peak bandwidth
constexpr double kScatteredReads = 0.102;     // this / teams is added to that factor: more teams read longer runs
constexpr double kBlockKilobyte = 0.000919;   // for each kB that one thread block reads
constexpr double kSharedKilobyte = 8.41e-05;  // added to that for each block that competes for L2
constexpr double kRereads = 0.500;            // the share of the weights that stream-K reads again, each time
constexpr double kMulticastShare = 0.475;     // the fraction of x that a block pays for with multicast

// The prologue, and the parts of a unit and of the traffic that the pipeline does not hide.
constexpr double kMulticastStart = 0.269;
constexpr double kStart = 0.0840;
constexpr double kFewWarps = 1.55;  // divided by the warps on a scheduler
constexpr double kCompactStart = 0.266;
constexpr double kExposedUnits = 0.668;
constexpr double kExposedTraffic = 0.468;

// Ending a job. An output is one strip's result for one token.
constexpr double kJob = 0.0131;
constexpr double kOutput = 0.000177;
constexpr double kStagedOutput = 8.39e-05;
constexpr double kTeamOutput = 3.42e-05;
constexpr double kCluster = 0.262;
constexpr double kWideCluster = 1.60;
constexpr double kClusterOutput = 0.00179;
constexpr double kSecondKernel = 1.05;
constexpr double kWorkspacePart = 0.268;
constexpr double kWorkspaceOutput = 2.59e-05;

}  // namespace bitfold::plan::measured
