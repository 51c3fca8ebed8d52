#include "plan/cost.h"

#include <algorithm>

namespace bitfold::plan {

double fused_cost(const Problem& p, int route, int block_tokens, const Schedule& s) {
  const bool compact = p.matrix.layout == BITFOLD_LAYOUT_COMPACT;
  const double warps = ceil_div(s.row_warps * s.teams, 4u);
  const double tensor = block_tokens * (route == BITFOLD_ROUTE_WGMMA ? 0.005 : 0.015);
  const double unit = std::max({warps * (compact ? 0.7 : 0.35), warps * tensor, compact ? 2.0 : 1.2});
  const double memory = p.weights * (compact ? 1.35 : 1.5) / (p.device.bandwidth * 0.9e-6);
  const double x = double(s.units()) * s.teams * std::min<i64>(block_tokens, p.tokens) * 512 / 4e6;
  const double parts = s.splits() ? 1.5 + s.blocks() * s.row_warps * 128.0 * block_tokens / 2e6 : 0;
  return 3 + std::max(s.span * unit, memory) + x * 0.3 + parts;
}

double unpack_cost(const Problem& p) {
  return p.weights * 3.4 / (p.device.bandwidth * 0.8e-6) +
         std::max(p.weights * 2 / (p.device.bandwidth * 0.8e-6), p.weights * p.tokens / 500e6) + 6;
}

}  // namespace bitfold::plan
