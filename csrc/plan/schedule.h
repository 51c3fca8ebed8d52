// How a fused product is shared out among thread blocks. Compiles for host and device.
//
// A job is a block of rows times a block of tokens. It is a run of units, and a unit is one tile for each warp of the
// thread block. Every block takes the same span of consecutive units, so a job may be split: its parts then go to the
// workspace in fp32 and a second kernel adds them in order.
#pragma once

#include "format/geometry.h"

namespace bitfold::plan {

struct Schedule {
  u32 row_warps, teams;
  u32 row_blocks, jobs;
  u32 job_units, span;
  u32 cluster = 1;  // if more, this many blocks share each job and add their parts themselves

  Schedule() = default;

  // `whole_jobs` rounds the span up so that no job is split.
  BITFOLD_HD Schedule(u32 strips, u32 tiles, u32 token_blocks, u32 row_warps, u32 teams, u32 blocks, bool whole_jobs)
      : row_warps(row_warps),
        teams(teams),
        row_blocks(ceil_div(strips, row_warps)),
        jobs(row_blocks * token_blocks),
        job_units(ceil_div(tiles, teams)),
        span(whole_jobs ? ceil_div(jobs, blocks) * job_units : ceil_div(jobs * job_units, blocks)) {}

  BITFOLD_HD u32 units() const { return jobs * job_units; }
  BITFOLD_HD u32 blocks() const { return ceil_div(units(), span); }
  BITFOLD_HD bool splits() const { return span % job_units != 0; }

  BITFOLD_HD bool needs_workspace() const { return splits() && cluster == 1; }

  // Possible where every block has an equal part of one job.
  BITFOLD_HD bool form_clusters() {
    if (span < job_units && job_units % span == 0 && job_units / span <= 4) cluster = job_units / span;
    return cluster > 1;
  }

  BITFOLD_HD u32 first_unit(u32 block) const { return block * span; }
  BITFOLD_HD u32 units_of(u32 block) const {
    const u32 first = first_unit(block);
    return first >= units() ? 0 : units() - first < span ? units() - first : span;
  }

  BITFOLD_HD u32 first_block_of(u32 job) const { return job * job_units / span; }
  BITFOLD_HD u32 last_block_of(u32 job) const { return ((job + 1) * job_units - 1) / span; }

  // Only a block's first and last job can be split, so it has two places in the workspace.
  BITFOLD_HD u32 place(u32 block, u32 job) const { return 2 * block + (job * job_units > first_unit(block)); }

  // The jobs that may be split: all of them where spans are short, else the one at each border between blocks.
  BITFOLD_HD u32 suspects() const { return span < job_units ? jobs : blocks() - 1; }
  BITFOLD_HD bool split_job(u32 suspect, u32& job) const {
    job = span < job_units ? suspect : first_unit(suspect + 1) / job_units;
    return span < job_units || first_unit(suspect + 1) % job_units != 0;
  }
};

// The schedule that the planner had in mind for a fused product.
inline Schedule schedule_of(const bitfold_matrix& matrix, i64 tokens, const bitfold_plan& plan) {
  const Geometry geometry(matrix);
  const auto over = [&](bool whole_jobs) {
    return Schedule(geometry.strips, geometry.tiles, u32(ceil_div<i64>(tokens, plan.block_tokens)),
                    plan.block_rows / kStripRows, plan.teams, plan.blocks, whole_jobs);
  };
  Schedule split = over(false);
  return plan.launches == 2 || (plan.route == BITFOLD_ROUTE_WGMMA && split.form_clusters()) ? split : over(true);
}

}  // namespace bitfold::plan
