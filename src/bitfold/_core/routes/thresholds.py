"""Where a GEMM changes route in Python. These routes use torch's kernels, so the C planner does not weigh them."""

# The grouped kernel decodes its rows again for every few tokens. Beyond these token counts, unpacking once costs less:
MOST_PARTIAL_TOKENS = 32  # for some of a pack's rows, such as one merged sibling's
MOST_BMM_TOKENS = 64  # for `bmm` with a stack of matrices

# With more pairs of a token and an expert than one launch takes, sorting them first saves reading experts twice.
PAIRS_PER_LAUNCH = 1024

# From this many pairs for each expert, torch's grouped GEMM on unpacked experts is faster, where it has a kernel.
FEWEST_UNPACKED_PAIRS = 96

# `bitfold tune` times neither short inputs, which are always fused, nor small matrices, where launches count for more.
MOST_UNTUNED_TOKENS = 64
FEWEST_TUNED_WEIGHTS = 1 << 23
