// What each job of an ordinary product covers. The grouped kernels have the same interface for mixtures of experts.
// Compiles for host and device.
#pragma once

#include "format/operands.h"
#include "plan/shared_layout.h"

namespace bitfold::plan {

constexpr u32 kNoStrip = 1u << 30;

struct Job {
  u32 first_strip, end_strip;
  u32 first_row, rows;  // the matrix rows that the columns of y stand for
  u32 first_token, tokens;

  BITFOLD_HD u32 strip(u32 row_warp) const {
    return first_strip + row_warp < end_strip ? first_strip + row_warp : kNoStrip;
  }

  // In a gated job, the warps from `result_strips` on take the up rows, which lie `gate_strips` below the gate rows.
  BITFOLD_HD u32 strip(u32 row_warp, u32 result_strips, u32 gate_strips) const {
    if (row_warp < result_strips) return strip(row_warp);
    const u32 gate = strip(row_warp - result_strips);
    return gate == kNoStrip ? kNoStrip : gate + gate_strips;
  }
};

class DenseJobs {
 public:
  static constexpr bool kMaySplit = true;

  struct Parameters {
    Schedule schedule;
    u32 rows, tokens, token_blocks, job_tokens;
    u32 last_start;         // no job's tokens start later, so the last job may repeat some of its neighbour's
    bool by_token = false;  // whether parts lie token by token, for the kernel that normalises them
    u32 x_box;              // the tokens that TMA loads at once

    Parameters() = default;
    Parameters(const Schedule& schedule, u32 rows, u32 tokens, u32 block_tokens)
        : schedule(schedule),
          rows(rows),
          tokens(tokens),
          token_blocks(ceil_div(tokens, block_tokens)),
          job_tokens(ceil_div(tokens, token_blocks)),
          last_start(tokens) {
      // Whole jobs give a token the same bits wherever it lies in them. So they may overlap, and be whole boxes.
      if (token_blocks > 1 && !schedule.splits()) {
        job_tokens = round_up(job_tokens, store_box_tokens(block_tokens));
        last_start = tokens - job_tokens;
      }
      x_box = schedule.multicast ? round_up<u32>(job_tokens, 16) / 2 : job_tokens;
    }
  };

  // A kernel's `block_tokens` is a constant, so the narrow ones, whose start counts most, lose the code that they never
  // run. The other arguments are what grouped jobs need.
  BITFOLD_HD DenseJobs(const Parameters& parameters, u32 thread_block, int block_tokens, u32 = 0, const Product& = {})
      : p_(parameters), thread_block_(thread_block), wide_(block_tokens > kNarrowTokens) {}

  BITFOLD_HD const Schedule& schedule() const { return p_.schedule; }
  BITFOLD_HD u32 multicast() const { return wide_ ? schedule().multicast : 0; }
  BITFOLD_HD u32 job_step() const { return wide_ ? schedule().job_step : 1; }
  BITFOLD_HD u32 block() const { return thread_block_ >> multicast(); }
  BITFOLD_HD u32 rank() const { return thread_block_ & multicast(); }
  BITFOLD_HD Portion portion() const {
    return job_step() > 1 ? schedule().round_robin_portion(block(), schedule().jobs) : schedule().portion(block());
  }

  BITFOLD_HD Job operator[](u32 job) const {
    const u32 row_blocks = schedule().row_blocks;
    u32 token_block = 0, row_block = job;
    if (job_step() > 1) {
      // A wave of jobs is then about as tall as it is wide, which asks least of L2.
      const u32 band = job / (kBandBlocks * row_blocks) * kBandBlocks, within = job - band * row_blocks;
      const u32 height = least(kBandBlocks, p_.token_blocks - band);
      row_block = within / height;
      token_block = band + within - row_block * height;
    } else if (job >= row_blocks) {
      // Rows vary fastest, so blocks that want the same weights for other tokens want them at about the same time.
      token_block = job / row_blocks;
      row_block = job - token_block * row_blocks;
    }
    const u32 first_token = least(token_block * p_.job_tokens, p_.last_start);
    return {((row_block << multicast()) + rank()) * schedule().row_warps,
            ceil_div<u32>(p_.rows, kStripRows),
            0,
            p_.rows,
            first_token,
            least(p_.job_tokens, p_.tokens - first_token)};
  }

  BITFOLD_HD u32 strip(const Job& job, u32 row_warp) const { return job.strip(row_warp); }
  BITFOLD_HD u32 x_row(u32 token) const { return token; }
  BITFOLD_HD u32 y_row(u32 token) const { return token; }

  BITFOLD_HD bool parts_by_token() const { return p_.by_token; }

  // For Hopper's producers.
  BITFOLD_HD u32 x_box() const { return p_.x_box; }
  BITFOLD_HD u32 x_boxes(const Job&) const { return 1 + multicast(); }
  BITFOLD_HD bool reads_weights_once() const { return p_.token_blocks == 1; }
  BITFOLD_HD u32 gate_strips() const { return 0; }

 protected:
  BITFOLD_HD u32 rows() const { return p_.rows; }

 private:
  static constexpr u32 kBandBlocks = 8;

  BITFOLD_HD static u32 least(u32 a, u32 b) { return a < b ? a : b; }

  const Parameters& p_;
  u32 thread_block_;
  bool wide_;
};

// The gate rows lie above the up rows, and y is SiLU(gate) * up. Half of a job's warps take each.
class GatedJobs : public DenseJobs {
 public:
  static constexpr bool kMaySplit = false;
  using DenseJobs::DenseJobs;

  BITFOLD_HD Job operator[](u32 job) const {
    const Job whole = DenseJobs::operator[](job);
    return {whole.first_strip / 2, gate_strips(), 0, rows() / 2, whole.first_token, whole.tokens};
  }

  BITFOLD_HD u32 strip(const Job& job, u32 row_warp) const {
    return job.strip(row_warp, schedule().row_warps / 2, gate_strips());
  }
  BITFOLD_HD u32 gate_strips() const { return rows() / (2 * kStripRows); }
};

}  // namespace bitfold::plan
