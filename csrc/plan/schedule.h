// How a fused product is shared out among thread blocks. Compiles for host and device.
//
// A job is a block of rows times a block of tokens. It is a run of units, and a unit is one tile for each warp of the
// thread block. Either whole jobs are assigned round-robin, or every block takes the same span of consecutive units
// (stream-K). A job may then be split: its parts go to the workspace in fp32 and a second kernel adds them in order.
//
// With multicast, a "block" here is a cluster of two thread blocks, which take neighbouring rows and share their x.
#pragma once

#include "format/geometry.h"

namespace bitfold::plan {

// A block's work: `units` units, from unit `unit` of job `job` on.
struct Portion {
  u32 job, unit, units;
};

struct Schedule {
  u32 row_warps, teams;
  u32 multicast;  // 1 or 0, so that it serves as both shift and mask of blockIdx
  u32 row_blocks, jobs;
  u32 job_units, span;
  u32 job_step = 1;  // from one of a block's jobs to its next
  u32 cluster = 1;   // if more, this many blocks share each job and add their parts themselves

  Schedule() = default;

  // `whole_jobs` rounds the span up so that no job is split.
  BITFOLD_HD Schedule(u32 strips, u32 tiles, u32 token_blocks, u32 row_warps, u32 teams, u32 thread_blocks,
                      bool whole_jobs, bool multicast = false)
      : row_warps(row_warps),
        teams(teams),
        multicast(multicast),
        row_blocks(ceil_div(strips, row_warps << multicast)),
        jobs(row_blocks * token_blocks),
        job_units(ceil_div(tiles, teams)),
        span(whole_jobs ? ceil_div(jobs, thread_blocks >> multicast) * job_units
                        : ceil_div(jobs * job_units, thread_blocks >> multicast)) {}

  BITFOLD_HD u32 units() const { return jobs * job_units; }
  BITFOLD_HD u32 blocks() const { return ceil_div(units(), span); }
  BITFOLD_HD u32 thread_blocks() const { return blocks() << multicast; }
  BITFOLD_HD bool splits() const { return span % job_units != 0; }

  BITFOLD_HD bool needs_workspace() const { return splits() && cluster == 1; }

  // Possible where every block has an equal part of one job.
  BITFOLD_HD bool form_clusters() {
    if (!multicast && span < job_units && job_units % span == 0 && job_units / span <= 4) cluster = job_units / span;
    return cluster > 1;
  }

  BITFOLD_HD u32 first_unit(u32 block) const { return block * span; }

  // Jobs that run at the same time are then neighbours, and find one another's x and weights in L2.
  BITFOLD_HD void assign_round_robin() { job_step = blocks(); }

  BITFOLD_HD Portion round_robin_portion(u32 block, u32 job_count) const {
    return {block, 0, block < job_count ? ceil_div(job_count - block, job_step) * job_units : 0};
  }

  BITFOLD_HD Portion portion(u32 block) const {
    const u32 first = first_unit(block), job = first / job_units;
    return {job, first - job * job_units, first >= units() ? 0 : units() - first < span ? units() - first : span};
  }

  BITFOLD_HD u32 first_block_of(u32 job) const { return job * job_units / span; }
  BITFOLD_HD u32 last_block_of(u32 job) const { return ((job + 1) * job_units - 1) / span; }

  // Only a block's first and last job can be split, so it has two places in the workspace.
  BITFOLD_HD u32 place(u32 block, u32 job) const { return 2 * block + (job * job_units > first_unit(block)); }

  // The jobs that may be split: all of them where spans are short, else the one at each border between blocks.
  BITFOLD_HD u32 split_candidates() const { return span < job_units ? jobs : blocks() - 1; }
  BITFOLD_HD bool split_job(u32 candidate, u32& job) const {
    job = span < job_units ? candidate : first_unit(candidate + 1) / job_units;
    return span < job_units || first_unit(candidate + 1) % job_units != 0;
  }
};

}  // namespace bitfold::plan
